"""Runs a machine of the trainer or of inference. It waits for the leader, follows it, and ends when the run does."""

import dataclasses
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import psutil
from filelock import FileLock, Timeout
from msgspec.structs import replace

from rl.cluster.desired_state import ARRIVAL, LEADER, DesiredState
from rl.cluster.network import export_run_key
from rl.console import RunConsole
from rl.doctor.findings import enforce
from rl.doctor.machine import check_machine
from rl.doctor.preflight import check_inference, check_placement
from rl.models.model_info import ModelInfo, describe_model, fetch_model, fingerprint
from rl.planning.devices import find_machine
from rl.planning.layouts import Role
from rl.planning.placement import Placement, place
from rl.services.processes import Processes, io_bytes_of
from rl.supervision.stop_signals import interrupt_on_signals
from rl_core.config import Config
from rl_core.errors import InputError, Interrupted, RunError
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.network.auth import RUN_KEY
from rl_core.network.heartbeat import (
    BEAT_SECONDS,
    SILENT_SECONDS,
    Heartbeat,
    HeartbeatReader,
    MachineStatus,
    heartbeat_thread,
    write_heartbeat,
)
from rl_core.run.folder import RunFolder

BEATS_PER_IO_COUNT = 4


@dataclass
class ThisMachine:
    """Holds what a follower has prepared for its services."""

    config: Config
    launch: Launch  # the leader's, with this machine's own devices and folders
    placement: Placement
    model: ModelInfo
    processes: Processes
    status: MachineStatus  # which the heartbeat writes
    console: RunConsole


class Reconciler(Protocol):
    """Makes the services of a machine match the desired state."""

    def reconcile(self, desired: DesiredState | None, is_leaving: bool) -> None:
        """Is called twice a second. There is no desired state while the leader is silent."""

    def may_leave(self) -> bool:
        """Tells whether a machine that was told to stop can now do so, without losing a step."""


class Follower:
    """Joins a run through its shared folder, and has a reconciler keep this machine's services going."""

    def __init__(self, config: Config, name: str, role: Role, waits_for_resume: bool) -> None:
        assert config.output_dir
        self._folder = RunFolder(Path(config.output_dir).expanduser().absolute())
        self._config = config
        self._name = name
        self._role = role
        self._waits_for_resume = waits_for_resume
        self._console = RunConsole()
        self._status = MachineStatus()
        self._is_leaving = False
        self._leader = HeartbeatReader(self._folder.cluster, LEADER, DesiredState)
        self._arrival = HeartbeatReader(self._folder.cluster, ARRIVAL, Heartbeat)

    def run(self, make_reconciler: Callable[[ThisMachine], Reconciler]) -> None:
        interrupt_on_signals()
        while desired := self._wait_for_leader():
            if export_run_key(self._folder, create=False) != desired.key_digest:
                raise InputError(f"{RUN_KEY} is not this run's key. Set it as on the orchestrator's machine.")
            self._config = self._folder.read_config()
            self._status = MachineStatus()
            try:
                with FileLock(self._folder.cluster / f".{self._name}.lock", timeout=0), heartbeat_thread(self._beat):
                    outcome = self._take_part(desired, make_reconciler)
            except Timeout:
                raise InputError(f"{self._name} of this run is already running. Give each its own --machine.") from None
            interrupt_on_signals()
            if outcome == 0:
                break
            if outcome is not None and (self._is_leaving or not self._waits_for_resume):
                raise Interrupted("the run has ended unfinished. The orchestrator's machine says why.")
        self._console.say("the run is complete")

    def _wait_for_leader(self) -> DesiredState | None:
        """Returns None if the run was complete already, and no orchestrator comes to take it further."""
        self._console.say(f"waiting for `rl orchestrator` in {self._folder.path}")
        timeout = self._config.stall_timeout
        began = time.monotonic()
        while True:
            is_arriving = self._is_leader_arriving()
            waited = time.monotonic() - began
            if not is_arriving and waited >= timeout:
                raise InputError(f"no orchestrator came in {timeout:g} s. Is {self._folder.path} shared with it?")

            self._leader.read()
            desired = self._leader.alive().get(LEADER)
            if desired and desired.launch and desired.outcome is None:
                return desired
            if not is_arriving and waited > min(SILENT_SECONDS, timeout / 2) and self._is_run_complete():
                return None
            time.sleep(BEAT_SECONDS)

    def _is_run_complete(self) -> bool:
        """A run that was completed on one machine does not count, since no orchestrator would have called us to it."""
        if not self._arrival.read():
            return False
        return self._folder.final.exists() and self._config.max_steps <= self._folder.read_config().max_steps

    def _is_leader_arriving(self) -> bool:
        self._arrival.read()
        return bool(self._arrival.alive(within=self._config.stall_timeout))

    def _take_part(self, desired: DesiredState, make_reconciler: Callable[[ThisMachine], Reconciler]) -> int | None:
        """Returns the run's exit status, or None if the leader has come back with other settings."""
        assert desired.launch
        try:
            model, placement = self._prepare(desired.launch)
            with Processes(self._folder.logs / f".{self._name}.lock") as processes:
                launch = replace(
                    desired.launch,
                    run_dir=str(self._folder.path),
                    model_dir=str(model.folder),
                    socket_dir=processes.socket_dir,
                    machine=self._name,
                    inference_device=placement.inference_device,
                    trainer_device="cuda" if placement.trainer_gpus else "cpu",
                    dtype=placement.dtype,
                    sizes=placement.sizes,
                )
                machine = ThisMachine(self._config, launch, placement, model, processes, self._status, self._console)
                return self._follow(desired.boot_id, make_reconciler(machine), processes)
        except Interrupted:
            raise
        except (InputError, RunError) as error:
            self._status.attempt = desired.launch.attempt if self._role == "trainer" else desired.boot_id
            self._status.trouble = f"cannot go on: {error}"
            self._status.exit_status = 1
            Reporter(self._folder.events_of(self._name), self._name).warn(f"{self._name} {self._status.trouble}")
            raise
        finally:
            self._status.servers = []

    def _prepare(self, launch: Launch) -> tuple[ModelInfo, Placement]:
        """Checks this machine, plans its devices, and gets the model."""
        config = self._config
        if launch.run_dir != str(self._folder.path):
            raise InputError(
                f"the run folder must have one path on every machine, and the orchestrator's is {launch.run_dir}"
            )
        machine = find_machine()
        enforce(check_machine(config, machine, self._role), self._console.warn)
        self._console.say(f"getting {config.model}")
        name = launch.model_dir if Path(launch.model_dir).is_dir() else config.model
        described = dataclasses.replace(describe_model(name, config.max_seq_len), setup=launch.setup)
        placement = place(config, machine, described, self._role)
        check_placement(placement, self._console)
        model = fetch_model(name, config.max_seq_len, with_code=config.trust_remote_code)
        model = dataclasses.replace(model, setup=launch.setup)
        if fingerprint(model.folder) != launch.base.fingerprint:
            raise InputError(f"the model in {model.folder} has other weights than on the orchestrator's machine.")
        if self._role == "inference":
            check_inference(config, placement, model, self._console.say)
        return model, placement

    def _follow(self, boot_id: str, reconciler: Reconciler, processes: Processes) -> int | None:
        signal.signal(signal.SIGINT, self._begin_to_leave)
        signal.signal(signal.SIGTERM, self._begin_to_leave)
        timeout = self._config.stall_timeout
        heard_at = time.monotonic()
        while True:
            processes.keep_reaper_alive()
            last_written = self._leader.read().get(LEADER)
            if last_written and last_written.outcome is not None:
                return last_written.outcome

            desired = self._leader.alive().get(LEADER)
            if desired:
                if desired.boot_id != boot_id and self._folder.read_config() != self._config:
                    return None
                boot_id = desired.boot_id
                heard_at = time.monotonic()

            is_leaving = self._is_leaving  # a signal may change it at any moment
            reconciler.reconcile(desired, is_leaving)
            if is_leaving and reconciler.may_leave():
                raise Interrupted("stopped.")
            if not self._is_leader_arriving() and time.monotonic() - heard_at > timeout:
                raise RunError(f"the orchestrator's machine has been silent for {timeout:g} s.")
            time.sleep(BEAT_SECONDS)

    def _begin_to_leave(self, *_: object) -> None:
        self._is_leaving = True
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C exits at once

    def _beat(self) -> None:
        status = self._status
        if status.beat % BEATS_PER_IO_COUNT == 0 and not status.servers:  # a server is judged by its tokens
            with suppress(psutil.Error):  # before this process has children, it may be downloading the model
                status.io_bytes = io_bytes_of(psutil.Process().children(recursive=True) or [psutil.Process()])
        write_heartbeat(self._folder.cluster / f"{self._name}.json", status)
