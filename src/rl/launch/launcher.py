"""Runs one training job, from a config to `final/`."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from inference import vllm
from rl.cluster.leader import Cluster, arriving
from rl.cluster.network import Address
from rl.console import RunConsole
from rl.doctor.findings import enforce
from rl.doctor.machine import check_machine
from rl.doctor.preflight import announce, check_inference, check_interpreters, freezes_experts
from rl.launch import resume as resuming
from rl.launch.summary import ending, shown
from rl.models.bases import check_base
from rl.models.find_weights import as_adapter, inherited_split_rule, starting_weights
from rl.models.model_info import ModelInfo, billions_in_name, describe_model, fetch_model, fingerprint
from rl.planning.devices import find_machine
from rl.planning.placement import NOWHERE, Placement, place, usable_gpus
from rl.services.commands import ServiceCommand, orchestrator, replica_names, services
from rl.services.fallback import fallbacks
from rl.services.processes import Processes
from rl.supervision.rewind import clear_unfinished, release_weights, rewind, undone_if_fruitless
from rl.supervision.supervisor import Supervisor, interrupt_on_signals
from rl_core import files
from rl_core.config import Config
from rl_core.config.load import with_secrets
from rl_core.errors import InputError
from rl_core.launch import EvalTask, Launch
from rl_core.run import checkpoints, history
from rl_core.run.checkpoints import BaseIdentity
from rl_core.run.folder import RunFolder, SplitRule, claim

DRY_RUN_DIR = "TERCET_DRY_RUN_DIR"  # for a caller that reads the result


def launch(
    config: Config, dry_run: bool = False, resume: bool = False, if_any: bool = False, address: Address | None = None
) -> None:
    """With an `address`, the trainer and inference run on other machines."""
    interrupt_on_signals()
    if config.machines and not address:
        raise InputError(
            "this run spans machines. Add [slurm], use `rl k8s`, or start `rl orchestrator`, `rl trainer` and "
            "`rl inference` yourself. For this machine alone, add: --trainer.machines 0 --inference.machines 0"
        )
    config, view = with_secrets(config), RunConsole(config.max_steps)
    folder = RunFolder(Path(config.output_dir or "").expanduser())
    if resume or (if_any and folder.is_run and folder.config.exists()):
        _resume(config, view, if_any and not resume, address)
    else:
        _begin(config, view, dry_run, address)


def _begin(config: Config, view: RunConsole, dry_run: bool, address: Address | None) -> None:
    if config.output_dir:
        try:
            RunFolder(Path(config.output_dir).expanduser()).check_free()  # before a long download
        except InputError as error:
            if not dry_run:
                raise
            view.warn(str(error))
    model, base, placement = _prepare(config, view)
    start_from = _checked_start(config, model)
    split_rule = _split_rule(config, start_from, model)
    scratch = (
        {"output_dir": os.environ.get(DRY_RUN_DIR) or tempfile.mkdtemp(prefix="tercet-dry-run-")} if dry_run else {}
    )
    with claim(config.model_copy(update=scratch), split_rule) as folder:
        view.say(f"run folder: {shown(folder.path)}")
        with ending(config, folder, view):
            run_services(
                config, folder, model, placement, view, address, base=base, dry_run=dry_run, start_from=start_from
            )
        if dry_run:
            view.say("nothing was trained." + f" The rollouts are in {folder.eval_rollouts}" * (not config.is_sft))


def _resume(config: Config, view: RunConsole, if_any: bool, address: Address | None) -> None:
    """Nothing in the folder changes until every check has passed."""
    folder = resuming.find_run(config)
    with folder.locked():
        checkpoint = checkpoints.newest(folder, view.warn)
        changes = resuming.check_settings(checkpoint, config) if checkpoint else []
        last = history.last_step(folder)
        # A scheduler may start a run again that had stopped early.
        if folder.final.exists() and config.max_steps <= (folder.read_config().max_steps if if_any else last):
            view.say(f"{shown(folder.path)} is complete at step {last}. To train it further, raise --max-steps.")
            return
        if (not checkpoint and not if_any) or (folder.final.exists() and not folder.checkpoint(last).exists()):
            raise resuming.nothing_to_resume(folder)
        model, base, placement = _prepare(config, view)
        step, start_from = (checkpoint.step, "") if checkpoint else (0, _checked_start(config, model))
        if checkpoint and base.fingerprint != checkpoint.base.fingerprint:
            raise InputError(
                f'model "{config.model}" has other weights than the model that {checkpoint.path} was trained on, '
                f"which was in {checkpoint.base.folder}. Name that as --model, or start a new run."
            )
        view.say(f"resuming {shown(folder.path)} from step {step}" if step else f"run folder: {shown(folder.path)}")
        for change in changes:
            view.say(f"changed: {change}", "yellow")
        if not checkpoint and (split_rule := _split_rule(config, start_from, model)) != folder.split_rule():
            folder.mark(split_rule)  # it begins only now
        if folder.final.exists():
            view.say(f"final/ moves to {shown(folder.adapters)}, and a new one is written at the end")
        stored, was_complete = folder.config.read_text("utf-8-sig"), folder.final.exists()
        release_weights(folder, [config.inference.url])
        rewind(folder, step)
        if checkpoint and changes:
            folder.sources.mkdir(exist_ok=True)
            files.replace_file(folder.sources / f"config-until-{step}.toml", checkpoint.config.to_toml().encode())
        folder.lay_out(config)
        job = {"base": base, "step": step, "start_from": start_from}
        with ending(config, folder, view), undone_if_fruitless(folder, step, stored, was_complete and last == step):
            run_services(config, folder, model, placement, view, address, "", **job)


def _checked_start(config: Config, model: ModelInfo) -> str:
    start_from = starting_weights(config)
    if start_from and (adapter := as_adapter(Path(start_from))):
        check_base(adapter, config.model, model.folder)
    return start_from


def _split_rule(config: Config, start_from: str, model: ModelInfo) -> SplitRule:
    data = config.sft.data if config.sft and config.is_sft else ""
    return inherited_split_rule(Path(name).expanduser() for name in (start_from, model.folder, data) if name)


def _prepare(config: Config, view: RunConsole) -> tuple[ModelInfo, BaseIdentity, Placement]:
    if config.machines:  # each of the others places its own service
        check_interpreters(config)
        with arriving(RunFolder(Path(config.output_dir or "").expanduser())):
            view.say(f"getting {config.model}")
            model = fetch_model(config.model, config.max_seq_len, with_code=config.trust_remote_code)
        check_inference(config, NOWHERE, model)
        return model, BaseIdentity(str(model.folder), fingerprint(model.folder), model.multimodal), NOWHERE
    machine = find_machine()
    check_interpreters(config)
    enforce(check_machine(config, machine), view.warn)
    usable_gpus(config, machine, billions_in_name(config.model))
    view.say(f"getting {config.model}")
    placement = place(config, machine, describe_model(config.model, config.max_seq_len))
    announce(placement, view)  # before a long download
    model = fetch_model(config.model, config.max_seq_len, with_code=config.trust_remote_code)
    check_inference(config, placement, model)
    if freezes_experts(model, placement):
        view.warn("without a GPU, vLLM cannot reload routed experts, so they are frozen. The embedded engine can.")
    return model, BaseIdentity(str(model.folder), fingerprint(model.folder), model.multimodal), placement


def run_services(
    config: Config,
    folder: RunFolder,
    model: ModelInfo,
    placement: Placement,
    view: RunConsole,
    address: Address | None = None,
    module: str = "",
    **job: Any,
) -> None:
    """Returns when the orchestrator, which is `module`, has ended well. `job` holds further fields of the Launch."""
    interrupt_on_signals()
    url = "" if config.is_sft or job.get("eval_task", EvalTask()).endpoint else config.inference.url
    try:
        with Cluster(config, folder, address) if address else Processes(folder.reaper_lock) as processes, view:
            own = {name: os.path.join(processes.socket_dir, name) for name in replica_names(placement.replicas)}
            launch = Launch(
                run_dir=str(folder.path),
                model_dir=str(model.folder),
                socket_dir=processes.socket_dir,
                servers={"inference": url} if url else own,
                inference_device=placement.inference_device,
                trainer_device="cuda" if placement.trainer_gpus else "cpu",
                dtype=placement.dtype,
                sizes=placement.sizes,
                frozen_experts=freezes_experts(model, placement),
                attempt=secrets.token_hex(8),
                **job,
            )
            planned = services(config, launch, placement, model)
            planned["orchestrator"] = orchestrator(module or "orchestrator" + ".sft" * config.is_sft, launch)
            if isinstance(processes, Cluster):
                launch.channels, planned["trainer"] = (
                    processes.channels,
                    ServiceCommand([], {}, folder.log("trainer-0"), []),
                )
            view.say("starting the services" + f", at {address and address.host}" * bool(address))
            supervisor = Supervisor(
                config, launch, planned, fallbacks(config, launch, placement, model), processes, view
            )
            supervisor.run(inference_first=placement.shares_a_gpu and vllm.profiles_memory(config))
    finally:
        with suppress(OSError):
            clear_unfinished(folder)
            release_weights(folder, [url])
