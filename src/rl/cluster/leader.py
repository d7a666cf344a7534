"""Shows the other machines to the supervisor, which treats a remote trainer just like a local one.

Nothing is sent to a machine. The leader changes the desired state, and reads the statuses that come back.
"""

import secrets
import signal
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Self

from rl.cluster.desired_state import ARRIVAL, LEADER, DesiredState
from rl.cluster.network import Address, export_run_key, export_server_key
from rl.supervision.decision import ServiceFailure
from rl_core.config import Config
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.network.heartbeat import (
    SILENT_SECONDS,
    Heartbeat,
    HeartbeatReader,
    IoBytes,
    MachineStatus,
    heartbeat_thread,
    write_heartbeat,
)
from rl_core.run.folder import RunFolder

STOP_SECONDS = 15  # for a machine to end its trainer
LOST = -signal.SIGHUP  # stands for the exit status of a trainer whose machine has fallen silent


def arriving(folder: RunFolder) -> AbstractContextManager[None]:
    """Keeps the other machines waiting before there is a desired state: a download may outlast their patience."""
    if not folder.is_run:
        folder.mark()
    folder.cluster.mkdir(exist_ok=True)
    return heartbeat_thread(partial(write_heartbeat, folder.cluster / f"{ARRIVAL}.json", Heartbeat()))


class Leader:
    """Publishes the desired state, and keeps the other machines' statuses. It is the run's `OtherMachines`."""

    def __init__(self, config: Config, folder: RunFolder, address: Address) -> None:
        assert config.machines
        trainer_machines, self._inference_machines = config.machines
        self.folder = folder
        folder.cluster.mkdir(exist_ok=True)
        self.desired = DesiredState(boot_id=secrets.token_hex(8), key_digest=export_run_key(folder, create=True))
        if not config.inference.url:
            export_server_key()
        trainer_channel, steps_channel = address.endpoints("tcp", 2)
        self.channels = {"trainer": trainer_channel, "steps": steps_channel}

        self.trainer = RemoteTrainer(self, [f"trainer-{number}" for number in range(trainer_machines)])
        self._heartbeats = HeartbeatReader(folder.cluster, "*-*", MachineStatus)
        self.statuses: dict[str, MachineStatus] = {}  # of every machine, also of those that are lost
        self.alive: dict[str, MachineStatus] = {}

    @contextmanager
    def leading(self) -> Iterator[Self]:
        """Keeps up the heartbeat, and at the end tells the other machines how the run has ended."""
        with heartbeat_thread(self._beat):
            outcome = 1
            try:
                yield self
                outcome = 0
            finally:
                self.desired.outcome = outcome

    def servers(self) -> list[str]:
        return [url for status in self.alive.values() for url in status.servers]

    def suspect(self, url: str) -> None:
        suspects = self.desired.suspects
        self.desired.suspects = suspects | {url: suspects.get(url, 0) + 1}  # a new one: a thread may be encoding it

    def failure(self) -> ServiceFailure | None:
        for name, status in self.trainer.of_this_attempt(self.alive).items():
            if status.trouble:
                return ServiceFailure("trainer", f"the trainer on machine {name} {status.trouble}", can_still_save=True)

        # An inference machine outlives attempts, so it marks its failure with our boot id.
        statuses = self.statuses.values()
        failed = [status for status in statuses if status.attempt == self.desired.boot_id and status.exit_status]
        if failed and len(failed) >= self._inference_machines and not self.servers():
            text = f"every inference machine has failed. The last: {failed[-1].trouble}"
            return ServiceFailure("inference", text, final=True)
        return None

    def io_bytes(self) -> IoBytes:
        return sum((status.io_bytes for status in self.alive.values()), IoBytes())

    def _beat(self) -> None:
        write_heartbeat(self.folder.cluster / f"{LEADER}.json", self.desired)
        statuses = self._heartbeats.read()
        self.alive = self._heartbeats.alive()  # first, so that a new machine is never taken for a lost one
        self.statuses = statuses
        self.trainer.report_absent_machines()


class RemoteTrainer:
    """Is the trainer's `Service`, when its ranks run on other machines."""

    def __init__(self, leader: Leader, machines: list[str]) -> None:
        self._leader = leader
        self._machines = machines
        self._reported_absent: list[str] = []

    @property
    def is_started(self) -> bool:
        return self._leader.desired.train

    def start(self, launch: Launch) -> None:
        self._reported_absent = []
        self._leader.desired.launch = launch
        self._leader.desired.train = True
        self.report_absent_machines()

    def poll(self) -> int | None:
        """Returns the status of the first machine that has failed. The orchestrator knows when all have ended well."""
        return next(iter(self._failed_machines().values()), None)

    def describe_exit(self, status: int) -> str:
        for name in self._failed_machines():
            trouble = self._leader.statuses[name].trouble or f"has been silent for {SILENT_SECONDS} s."
            return f"on machine {name} {trouble}"
        return f"exited with status {status}."  # its machine has been replaced meanwhile

    def ask_to_finish(self) -> None:
        """A trainer ignores this, here as on one machine. It finishes when the orchestrator tells it to."""

    def stop(self, seconds: float = STOP_SECONDS) -> None:
        if not self.is_started:
            return
        self._leader.desired.train = False
        deadline = time.monotonic() + seconds
        while self._is_running_anywhere() and time.monotonic() < deadline:
            time.sleep(0.1)
        for rendezvous_file in self._leader.folder.cluster.glob("ranks-*"):
            rendezvous_file.unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.stop(0 if error_type is KeyboardInterrupt else STOP_SECONDS)

    def of_this_attempt(self, statuses: dict[str, MachineStatus]) -> dict[str, MachineStatus]:
        """Picks the trainer's machines that have taken up the current launch."""
        launch = self._leader.desired.launch
        if launch is None:
            return {}
        ours = {name: statuses[name] for name in self._machines if name in statuses}
        return {name: status for name, status in ours.items() if status.attempt == launch.attempt}

    def report_absent_machines(self) -> None:
        absent = [name for name in self._machines if name not in self._leader.alive]
        if self.is_started and absent and absent != self._reported_absent:
            reporter = Reporter(self._leader.folder.events, "trainer")
            reporter.status(f"waiting for `rl trainer` on {', '.join(absent)}")
            self._reported_absent = absent

    def _is_running_anywhere(self) -> bool:
        return any(status.exit_status is None for status in self.of_this_attempt(self._leader.alive).values())

    def _failed_machines(self) -> dict[str, int]:
        failed = {}
        for name, status in self.of_this_attempt(self._leader.statuses).items():
            if status.exit_status:
                failed[name] = status.exit_status
            elif status.exit_status is None and name not in self._leader.alive:
                failed[name] = LOST
        return failed
