"""Puts the services of one launch together, and hands them to the supervisor."""

import os
import secrets
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from inference import vllm
from rl.cluster.leader import Leader
from rl.cluster.network import Address
from rl.console import RunConsole
from rl.doctor.preflight import freezes_experts
from rl.models.model_info import ModelInfo
from rl.models.teacher import TeacherModel
from rl.planning.placement import Placement
from rl.services import commands
from rl.services.fallback import fallbacks
from rl.services.processes import Processes
from rl.services.service import LocalService, Service
from rl.supervision.clock import Clock
from rl.supervision.inspector import Inspector
from rl.supervision.monitor import Monitor
from rl.supervision.remote import NoOtherMachines, OtherMachines
from rl.supervision.rewind import clear_unfinished, release_weights
from rl.supervision.stop_signals import catching_stop_signals, interrupt_on_signals
from rl.supervision.supervisor import Supervisor
from rl_core.config import Config
from rl_core.launch import TEACHER, EvalTask, Launch, TeacherLaunch
from rl_core.run.checkpoints import BaseIdentity
from rl_core.run.folder import RunFolder


@dataclass(frozen=True)
class Assignment:
    """Says what the services are to do, beyond what the config says. `Launch` explains the fields."""

    orchestrator: str  # the module that runs as the orchestrator
    server_url: str | None  # of an inference server that the user has started
    base: BaseIdentity = field(default_factory=lambda: BaseIdentity("", ""))
    step: int = 0
    start_from: str = ""
    dry_run: bool = False
    eval_task: EvalTask = field(default_factory=EvalTask)
    teacher: TeacherModel | None = None  # that the run serves


def run_services(
    config: Config,
    folder: RunFolder,
    model: ModelInfo,
    placement: Placement,
    assignment: Assignment,
    console: RunConsole,
    address: Address | None = None,
) -> None:
    """Returns when the orchestrator has ended well. With an `address`, the other services run on other machines."""
    interrupt_on_signals()
    with ExitStack() as stack:
        stack.callback(_clean_up, folder, assignment.server_url)
        leader = stack.enter_context(Leader(config, folder, address).leading()) if address else None
        processes = stack.enter_context(Processes(folder.reaper_lock))
        stack.enter_context(console)

        launch = _launch(folder, model, placement, assignment, processes.socket_dir)
        local = commands.services(config, launch, placement, model)
        if assignment.teacher and placement.teacher:
            launch.teacher = _lay_out_teacher(assignment.teacher, placement.teacher, launch.teacher_dir)
            local[TEACHER] = commands.teacher(config, launch, placement.teacher, assignment.teacher.info)
        local["orchestrator"] = commands.orchestrator(assignment.orchestrator, launch)
        services: dict[str, Service] = {name: LocalService(name, local[name], processes) for name in local}
        other_machines: OtherMachines = NoOtherMachines()
        if leader:
            launch.channels = leader.channels
            services["trainer"] = stack.enter_context(leader.trainer)  # so it ends before the orchestrator
            other_machines = leader
        console.say(f"starting the services, at {address.host}" if address else "starting the services")

        clock = Clock()
        inspector = Inspector(processes, other_machines, folder)
        supervisor = Supervisor(
            config=config,
            launch=launch,
            services=services,
            fallbacks=[
                (fallback, LocalService("inference", fallback.service, processes))
                for fallback in fallbacks(config, launch, placement, model)
            ],
            monitor=Monitor(config, launch, services, other_machines, inspector, console, clock),
            console=console,
            clock=clock,
            is_told_to_stop=stack.enter_context(catching_stop_signals()),
        )
        supervisor.run(inference_first=placement.shares_a_gpu and vllm.profiles_memory(config))


def _launch(
    folder: RunFolder, model: ModelInfo, placement: Placement, assignment: Assignment, socket_dir: str
) -> Launch:
    servers = {name: os.path.join(socket_dir, name) for name in commands.replica_names(placement.replicas)}
    if assignment.server_url:
        servers = {"inference": assignment.server_url}
    return Launch(
        run_dir=str(folder.path),
        model_dir=str(model.folder),
        socket_dir=socket_dir,
        servers=servers,
        inference_device=placement.inference_device,
        trainer_device="cuda" if placement.trainer_gpus else "cpu",
        dtype=placement.dtype,
        sizes=placement.sizes,
        setup=model.setup,
        dry_run=assignment.dry_run,
        start_from=assignment.start_from,
        frozen_experts=freezes_experts(model, placement),
        base=assignment.base,
        step=assignment.step,
        attempt=secrets.token_hex(8),
        eval_task=assignment.eval_task,
    )


def _lay_out_teacher(teacher: TeacherModel, placement: Placement, folder: Path) -> TeacherLaunch:
    folder.mkdir()
    adapter_dir = ""
    if teacher.adapter:
        adapter_dir = str(folder / teacher.adapter.copy_for_serving(folder, teacher.info.multimodal))
    return TeacherLaunch(
        model_dir=str(teacher.info.folder),
        max_seq_len=teacher.max_seq_len,
        device=placement.inference_device,
        dtype=placement.dtype,
        sizes=placement.sizes,
        setup=teacher.info.setup,
        adapter_dir=adapter_dir,
        rank=teacher.rank,
        adapted_layers=teacher.adapter.layer_names() if teacher.adapter else [],
    )


def _clean_up(folder: RunFolder, server_url: str | None) -> None:
    with suppress(OSError):
        clear_unfinished(folder)
        release_weights(folder, [server_url])
