"""A machine that runs the trainer or inference. It waits for orders, follows them, and ends when the run does."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import psutil
from filelock import FileLock, Timeout
from msgspec.structs import replace

from rl.cluster.desired_state import DesiredState
from rl.cluster.network import take_key
from rl.console import RunConsole
from rl.doctor.findings import enforce
from rl.doctor.machine import check_machine
from rl.doctor.preflight import announce, check_inference
from rl.models.model_info import ModelInfo, describe_model, fetch_model, fingerprint
from rl.planning.devices import find_machine
from rl.planning.layouts import Role
from rl.planning.placement import Placement, place
from rl.services.processes import Processes, moved_by
from rl.supervision.supervisor import interrupt_on_signals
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
    beating,
    post,
)
from rl_core.run.folder import RunFolder

COUNT_BEATS = 4  # between counts of the bytes moved


class Duty(Protocol):
    def tend(self, orders: DesiredState | None, leaving: bool) -> bool:
        """Called twice a second; without orders if their machine is silent. Returns whether it may leave."""


class Follower:
    def __init__(self, config: Config, name: str, role: Role, waits: bool) -> None:
        assert config.output_dir
        self.folder, self.view, self.name = (
            RunFolder(Path(config.output_dir).expanduser().absolute()),
            RunConsole(),
            name,
        )
        self.config, self.report, self._role, self._waits = config, MachineStatus(), role, waits
        self._board, self._leaving = HeartbeatReader(self.folder.cluster, "orders", DesiredState), False
        self._arrival = HeartbeatReader(self.folder.cluster, "arrival", Heartbeat)

    def run(self, take_up: Callable[["Follower", Launch, Placement, ModelInfo, Processes], Duty]) -> None:
        interrupt_on_signals()
        while orders := self._wait_for_orders():
            if take_key(self.folder, make=False) != orders.key_digest:
                raise InputError(f"{RUN_KEY} is not this run's key. Set it as on the orchestrator's machine.")
            self.config, self.report = self.folder.read_config(), MachineStatus()
            try:
                with FileLock(self.folder.cluster / f".{self.name}.lock", timeout=0), beating(self._beat):
                    outcome = self._serve(orders, take_up)
            except Timeout:
                raise InputError(f"{self.name} of this run is already running. Give each its own --machine.") from None
            interrupt_on_signals()
            if outcome and (self._leaving or not self._waits):
                raise Interrupted("the run has ended unfinished. The orchestrator's machine says why.")
            if outcome == 0:
                break
        self.view.say("the run is complete")

    def _wait_for_orders(self) -> DesiredState | None:
        """None if the run was complete already, and no orchestrator comes to take it further."""
        self.view.say(f"waiting for `rl orchestrator` in {self.folder.path}")
        began = time.monotonic()
        while (arriving := self._is_arriving()) or time.monotonic() - began < self.config.stall_timeout:
            last, live = self._board.read().get("orders"), self._board.alive().get("orders")
            if live and live.launch and live.outcome is None:
                return live
            is_late = not arriving and time.monotonic() - began > min(SILENT_SECONDS, self.config.stall_timeout / 2)
            is_over = last and is_late and self.folder.final.exists()
            if is_over and self.config.max_steps <= self.folder.read_config().max_steps:
                return None
            time.sleep(BEAT_SECONDS)
        raise InputError(
            f"no orchestrator came in {self.config.stall_timeout:g} s. Is {self.folder.path} shared with it?"
        )

    def _is_arriving(self) -> bool:
        self._arrival.read()
        return bool(self._arrival.alive(within=self.config.stall_timeout))

    def _serve(self, orders: DesiredState, take_up: Callable[..., Duty]) -> int | None:
        """Returns the run's exit status, or None if its settings have changed."""
        assert orders.launch
        try:
            model, placement = self._prepare(orders.launch)
            with Processes(self.folder.logs / f".{self.name}.lock") as processes:
                launch = replace(
                    orders.launch,
                    run_dir=str(self.folder.path),
                    model_dir=str(model.folder),
                    socket_dir=processes.socket_dir,
                    machine=self.name,
                    inference_device=placement.inference_device,
                    trainer_device="cuda" if placement.trainer_gpus else "cpu",
                    dtype=placement.dtype,
                    sizes=placement.sizes,
                )
                return self._follow(orders, take_up(self, launch, placement, model, processes), processes)
        except (InputError, RunError) as error:
            if not isinstance(error, Interrupted):
                self.report.attempt = orders.launch.attempt if self._role == "trainer" else orders.life
                self.report.status, self.report.trouble = 1, f"cannot go on: {error}"
                Reporter(self.folder.events_of(self.name), self.name).warn(f"{self.name} {self.report.trouble}")
            raise
        finally:
            self.report.servers = []

    def _prepare(self, launch: Launch) -> tuple[ModelInfo, Placement]:
        config = self.config
        if launch.run_dir != str(self.folder.path):
            raise InputError(
                f"the run folder must have one path on every machine, and the orchestrator's is {launch.run_dir}"
            )
        machine = find_machine()
        enforce(check_machine(config, machine, self._role), self.view.warn)
        self.view.say(f"getting {config.model}")
        name = launch.model_dir if Path(launch.model_dir).is_dir() else config.model
        placement = place(config, machine, describe_model(name, config.max_seq_len), self._role)
        announce(placement, self.view)
        model = fetch_model(name, config.max_seq_len, with_code=config.trust_remote_code)
        if fingerprint(model.folder) != launch.base.fingerprint:
            raise InputError(f"the model in {model.folder} has other weights than on the orchestrator's machine.")
        if self._role == "inference":
            check_inference(config, placement, model)
        return model, placement

    def _follow(self, first: DesiredState, duty: Duty, processes: Processes) -> int | None:
        def leave(*_: object) -> None:
            self._leaving = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, leave)
        life, heard = first.life, time.monotonic()
        while True:
            processes.keep_reaper()
            last, live = self._board.read().get("orders"), self._board.alive().get("orders")
            if last and last.outcome is not None:
                return last.outcome
            if live and live.life != life and self.folder.read_config() != self.config:
                return None
            life, heard = (live.life, time.monotonic()) if live else (life, heard)
            if duty.tend(live, self._leaving) and self._leaving:
                raise Interrupted("stopped.")
            if not self._is_arriving() and time.monotonic() - heard > self.config.stall_timeout:
                raise RunError(f"the orchestrator's machine has been silent for {self.config.stall_timeout:g} s.")
            time.sleep(BEAT_SECONDS)

    def _beat(self) -> None:
        if not self.report.beat % COUNT_BEATS and not self.report.servers:  # a server is judged by its tokens
            with suppress(psutil.Error):  # before it has children, it may be downloading the model
                self.report.moved = moved_by(psutil.Process().children(recursive=True) or [psutil.Process()])
        post(self.folder.cluster / f"{self.name}.json", self.report)
