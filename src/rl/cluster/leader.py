"""The services as the orchestrator's machine sees them. The supervisor treats a remote trainer like a local one.

Inference machines restart their own servers, and may come and go.
"""

import secrets
import signal
import time
from collections.abc import Collection
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Self

import msgspec

from rl.cluster.desired_state import DesiredState
from rl.cluster.network import Address, guard_servers, take_key
from rl.services.commands import ServiceCommand
from rl.services.processes import Processes
from rl.services.reaper import GRACE_SECONDS
from rl.supervision.restarts import ServiceFailure
from rl_core.config import Config
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.network.heartbeat import SILENT_SECONDS, Heartbeat, HeartbeatReader, MachineStatus, beating, post
from rl_core.run.folder import RunFolder

OBEY_SECONDS = 15  # for a machine to end its trainer


def arriving(folder: RunFolder) -> AbstractContextManager[None]:
    """Keeps the other machines waiting before there are orders: a model's download may outlast their patience."""
    if not folder.is_run:
        folder.mark()
    folder.cluster.mkdir(exist_ok=True)
    return beating(partial(post, folder.cluster / "arrival.json", Heartbeat()))


class Cluster(Processes):
    def __init__(self, config: Config, folder: RunFolder, address: Address) -> None:
        assert config.machines
        folder.cluster.mkdir(exist_ok=True)
        self._orders = DesiredState(secrets.token_hex(8), take_key(folder, make=True))
        if not config.inference.url:
            guard_servers()
        self.channels = dict(zip(("trainer", "steps"), address.endpoints("tcp", 2), strict=True))
        super().__init__(folder.reaper_lock)
        self._folder, (trainers, self._servers_wanted) = folder, config.machines
        self._trainers = [f"trainer-{number}" for number in range(trainers)]
        self._board, self._stack = HeartbeatReader(folder.cluster, "*-*", MachineStatus), ExitStack()
        self._reports: dict[str, MachineStatus] = {}
        self._alive: dict[str, MachineStatus] = {}
        self._absent: list[str] = []

    def start(self, name: str, service: ServiceCommand) -> None:
        launch = msgspec.json.decode(Path(self.socket_dir, "launch.json").read_bytes(), type=Launch)
        self._orders.launch = launch
        if name != "trainer":
            return super().start(name, service)
        self.logs[name], self._orders.train, self._absent = service.log, True, []
        self._look()

    def end(self, name: str, grace: float = GRACE_SECONDS) -> None:
        if name != "trainer" or not self._orders.train:
            return super().end(name, grace)
        self._orders.train, deadline = False, time.monotonic() + OBEY_SECONDS * bool(grace)
        while any(each.status is None for each in self._working(self._alive).values()) and time.monotonic() < deadline:
            time.sleep(0.1)
        for path in self._folder.cluster.glob("ranks-*"):
            path.unlink(missing_ok=True)

    def exits(self) -> dict[str, int | None]:
        if not self._orders.train:
            return super().exits()
        statuses = [self._status(name, report) for name, report in self._working(self._reports).items()]
        return super().exits() | {"trainer": next(filter(None, statuses), None)}

    def describe_exit(self, name: str, status: int) -> str:
        for machine, report in self._working(self._reports).items() if name == "trainer" else ():
            if self._status(machine, report):
                return f"on machine {machine} {report.trouble or f'has been silent for {SILENT_SECONDS} s.'}"
        return super().describe_exit(name, status)

    def moved(self, skipped: Collection[str], with_environments: bool) -> tuple[int, int]:
        written, read = zip(
            super().moved(skipped, with_environments), *(report.moved for report in self._alive.values()), strict=True
        )
        return sum(written), sum(read)

    def remote_servers(self) -> list[str]:
        return [url for report in self._alive.values() for url in report.servers]

    def suspect(self, address: str) -> None:
        self._orders.suspects = self._orders.suspects | {address: self._orders.suspects.get(address, 0) + 1}

    def trouble(self) -> ServiceFailure | None:
        for name, report in self._working(self._alive).items():
            if report.trouble:
                return ServiceFailure("trainer", f"the trainer on machine {name} {report.trouble}", stalled=True)
        failed = [each for each in self._reports.values() if each.attempt == self._orders.life and each.status]
        if failed and len(failed) >= self._servers_wanted and not self.remote_servers():
            return ServiceFailure(
                "inference", f"every inference machine has failed. The last: {failed[-1].trouble}", final=True
            )
        return None

    def _working(self, reports: dict[str, MachineStatus]) -> dict[str, MachineStatus]:
        """The trainer's machines that have taken up the current orders."""
        attempt = self._orders.launch and self._orders.launch.attempt
        return {name: reports[name] for name in self._trainers if name in reports and reports[name].attempt == attempt}

    def _status(self, name: str, report: MachineStatus) -> int | None:
        return -signal.SIGHUP if report.status is None and name not in self._alive else report.status

    def _beat(self) -> None:
        post(self._folder.cluster / "orders.json", self._orders)
        reports = self._board.read()
        self._alive, self._reports = self._board.alive(), reports
        self._look()

    def _look(self) -> None:
        absent = [name for name in self._trainers if name not in self._alive]
        if absent and absent != self._absent and self._orders.train:
            Reporter(self._folder.events, "trainer").status(f"waiting for `rl trainer` on {', '.join(absent)}")
            self._absent = absent

    def __enter__(self) -> Self:
        self._stack.enter_context(beating(self._beat))
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with self._stack:
            super().__exit__(kind, *details)
            self._orders.outcome = int(kind is not None)
