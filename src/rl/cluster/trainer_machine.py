"""Runs this machine's ranks of the trainer, once for each attempt. If they fail, the leader decides what follows."""

import os
import time

from msgspec.structs import replace

from rl.cluster.desired_state import DesiredState
from rl.cluster.follower import ThisMachine
from rl.cluster.leader import LOST
from rl.cluster.network import Address
from rl.services.commands import services
from rl.services.service import LocalService
from rl_core.errors import InputError
from rl_core.launch import Launch
from rl_core.network.heartbeat import HeartbeatReader, MachineStatus, TrainerPlan

SAVE_SECONDS = 600  # for which a machine that is told to stop lets its trainer save
TOLD_TO_STOP = "was told to stop."


class TrainerReconciler:
    """Starts and stops the local trainer as the leader wants, and reports how it has ended."""

    def __init__(self, machine: ThisMachine, address: Address, number: int) -> None:
        machine_count, _ = machine.config.machines or (1, 0)
        if number >= machine_count:
            raise InputError(f"--machine {number}: trainer.machines = {machine_count}, and they count from 0.")
        ranks = machine.placement.ranks
        self._machine = machine
        self._status = machine.status
        self._launch = replace(machine.launch, first_rank=number * ranks, world_size=machine_count * ranks)
        self._first_machine = HeartbeatReader(self._launch.folder.cluster, "trainer-0", MachineStatus)
        self._leave_by: float | None = None

        command = services(machine.config, self._launch, machine.placement, machine.model)["trainer"]
        if machine_count > 1:  # the ranks must then listen where the other machines reach them
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                command.variables[name] = os.environ.get(name, address.interface)
        self._trainer = LocalService("trainer", command, machine.processes)
        self._status.plan = TrainerPlan(ranks, self._launch.dtype, self._launch.sizes)

    def reconcile(self, desired: DesiredState | None, is_leaving: bool) -> None:
        status = self._status
        wanted = desired.launch if desired and desired.train else None
        is_wanted_attempt = wanted is not None and wanted.attempt == status.attempt

        if not self._trainer.is_started:
            if wanted and not is_wanted_attempt and not is_leaving:
                self._start(wanted)
        elif (exit_status := self._trainer.poll()) is not None:
            status.trouble = self._trainer.describe_exit(exit_status) if exit_status else ""
            self._trainer.stop()
            status.exit_status = exit_status
        elif not is_wanted_attempt:
            status.trouble = ""
            self._trainer.stop()
            status.exit_status = 0 if desired else LOST
        elif is_leaving:
            status.trouble = TOLD_TO_STOP  # on which the leader has the trainer save
            self._leave_by = self._leave_by or time.monotonic() + SAVE_SECONDS

        if is_leaving and wanted and status.exit_status == 0:
            status.trouble = TOLD_TO_STOP

    def may_leave(self) -> bool:
        is_overdue = self._leave_by is not None and time.monotonic() > self._leave_by
        return is_overdue or not self._trainer.is_started

    def _start(self, wanted: Launch) -> None:
        self._first_machine.read()
        first = self._first_machine.alive().get("trainer-0")
        if first is None or first.plan is None:
            return  # the next call tries again
        if (first.plan.ranks, first.plan.dtype) != (self._machine.placement.ranks, self._launch.dtype):
            raise InputError(
                f"the trainer's machines must be alike, but the first has {first.plan.ranks} ranks in "
                f"{first.plan.dtype}. Set trainer.ranks and dtype."
            )
        launch = replace(
            self._launch,
            sizes=first.plan.sizes,
            step=wanted.step,
            restarted=wanted.restarted,
            attempt=wanted.attempt,
            channels=wanted.channels,
            start_from=wanted.start_from,
            dry_run=wanted.dry_run,
        )
        self._trainer.start(launch)
        self._status.exit_status = None
        self._status.trouble = ""
        self._status.attempt = launch.attempt  # last, so that the leader never pairs it with the old outcome
        self._machine.console.say(f"the trainer starts from step {launch.step}. Its log is {self._trainer.command.log}")
