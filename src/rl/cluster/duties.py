"""What a trainer's machine and an inference machine each do with the orders."""

import os
import signal
import time
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from rl.cluster.desired_state import DesiredState
from rl.cluster.follower import Follower
from rl.cluster.network import Address, guard_servers
from rl.models.model_info import ModelInfo
from rl.planning.placement import Placement
from rl.services.commands import replica_names, services
from rl.services.processes import Processes
from rl.supervision.monitor import title
from rl.supervision.restarts import Restarts, ServiceFailure
from rl.supervision.watchdog import is_stuck
from rl_core.errors import InputError, RunError
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.network.heartbeat import HeartbeatReader, MachineStatus
from rl_core.run import history
from rl_core.sizes import Sizes

SAVE_SECONDS = 600  # that a trainer which is told to stop waits for the orchestrator's last word


@dataclass
class Duty:
    follower: Follower
    launch: Launch
    placement: Placement
    model: ModelInfo
    processes: Processes
    address: Address


@dataclass
class Training(Duty):
    """One trainer for each attempt. If it fails, the orchestrator's machine decides what follows."""

    number: int

    def __post_init__(self) -> None:
        machines = (self.follower.config.machines or (1, 0))[0]
        if self.number >= machines:
            raise InputError(f"--machine {self.number}: trainer.machines = {machines}, and they count from 0.")
        ranks = self.placement.ranks
        self.launch = replace(self.launch, first_rank=self.number * ranks, world_size=machines * ranks)
        self.follower.report.plan = {"ranks": ranks, "dtype": self.launch.dtype, "sizes": self.launch.sizes}
        self._first, self._leave_by = HeartbeatReader(self.follower.folder.cluster, "trainer-0", MachineStatus), 0.0

    def tend(self, orders: DesiredState | None, leaving: bool) -> bool:
        report, wanted = self.follower.report, orders.launch if orders and orders.train else None
        if "trainer" in self.processes.running:
            status = self.processes.exits()["trainer"]
            if status is not None or not wanted or wanted.attempt != report.attempt:
                report.trouble = self.processes.describe_exit("trainer", status) if status else ""
                self.processes.end("trainer")
                report.status = (0 if orders else -signal.SIGHUP) if status is None else status
            elif leaving:
                report.trouble, self._leave_by = "was told to stop.", self._leave_by or time.monotonic() + SAVE_SECONDS
                return time.monotonic() > self._leave_by
        elif wanted and wanted.attempt != report.attempt and not leaving:
            self._start(wanted)
        if leaving and report.status == 0 and wanted:
            report.trouble = "was told to stop."
        return "trainer" not in self.processes.running

    def _start(self, wanted: Launch) -> None:
        self._first.read()
        report = self.follower.report
        plan: dict[str, Any] = self._first.alive().get("trainer-0", MachineStatus()).plan
        if not plan:
            return
        if (plan["ranks"], plan["dtype"]) != (self.placement.ranks, self.launch.dtype):
            raise InputError(
                f"the trainer's machines must be alike, but the first has {plan['ranks']} ranks in {plan['dtype']}. "
                "Set trainer.ranks and dtype."
            )
        shared = ("step", "restarted", "attempt", "channels", "start_from", "dry_run")
        launch = replace(self.launch, **{key: getattr(wanted, key) for key in shared})
        replace(launch, sizes=msgspec.convert(plan["sizes"], Sizes)).save()
        service = services(self.follower.config, launch, self.placement, self.model)["trainer"]
        if launch.world_size > self.placement.ranks:
            names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
            service.variables |= {name: os.environ.get(name, self.address.interface) for name in names}
        self.processes.start("trainer", service)
        report.status, report.trouble, report.attempt = None, "", launch.attempt
        self.follower.view.say(f"the trainer starts from step {launch.step}. Its log is {service.log}")


@dataclass
class Serving(Duty):
    """The replicas outlive the trainer's generations."""

    def __post_init__(self) -> None:
        follower, names = self.follower, replica_names(self.placement.replicas)
        guard_servers()
        self._urls = dict(zip(names, self.address.endpoints("https", len(names)), strict=True))
        (launch := replace(self.launch, servers=self._urls)).save()
        self._services = services(follower.config, launch, self.placement, self.model)
        self._restarts, self._suspects = Restarts(follower.config.max_restarts), dict[str, int]()
        self._reporter = Reporter(follower.folder.events_of(follower.name), follower.name)
        for name, service in self._services.items():
            self.processes.start(name, service)
        follower.report.servers = list(self._urls.values())
        follower.view.say(f"serving at {', '.join(self._urls.values())}")

    def tend(self, orders: DesiredState | None, leaving: bool) -> bool:
        suspects = orders.suspects if orders else self._suspects
        for name, status in self.processes.exits().items() if not leaving else ():
            url = self._urls[name]
            if status is not None:
                self._restart(name, self.processes.describe_exit(name, status))
            elif suspects.get(url) != self._suspects.get(url) and url in suspects and is_stuck(url):
                self._restart(name, "is stuck.")
        self._suspects = suspects
        return True

    def _restart(self, name: str, why: str) -> None:
        follower, text = self.follower, f"the {title(name)} at {self._urls[name]} {why}"
        step = history.last_step(follower.folder)
        self.processes.end(name)
        if self._restarts.refusal(ServiceFailure(name, text), step, step) is None:
            self.processes.start(name, self._services[name])
        elif self.processes.running:
            follower.report.servers = [self._urls[each] for each in self.processes.running]
        else:
            raise RunError(text)
        text += "\nIt is restarted." if name in self.processes.running else "\nThe run goes on without it."
        follower.view.warn(text)
        self._reporter.write("warning", text)
