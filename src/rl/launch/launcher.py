"""Runs one training job, from a config to `final/`. It begins a new run, or resumes one."""

import os
import tempfile
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rl.cluster.leader import arriving
from rl.cluster.network import Address
from rl.console import RunConsole
from rl.doctor.findings import enforce
from rl.doctor.machine import check_machine
from rl.doctor.preflight import (
    check_inference,
    check_placement,
    check_teacher_key,
    freezes_experts,
    prepare_interpreters,
)
from rl.launch import variables
from rl.launch.resume import check_settings, find_run, nothing_to_resume, with_stored_adapter_shape
from rl.launch.start_services import Assignment, run_services
from rl.launch.summary import shown, summarised
from rl.models.bases import check_base
from rl.models.find_weights import as_adapter, inherited_split_rule
from rl.models.model_info import ModelInfo, billions_in_name, describe_model, fetch_model, fingerprint
from rl.models.setups import say_setup, trained_setup, with_chat_template, with_former_template, with_setup
from rl.models.start import resolve_start, with_base_model
from rl.models.teacher import TeacherModel, describe_teacher, fetch_teacher
from rl.planning.devices import find_machine
from rl.planning.placement import NO_SERVICES, Placement, usable_gpus
from rl.planning.teacher import place_with_teacher
from rl.supervision.rewind import release_weights, rewind, undone_on_early_failure
from rl.supervision.stop_signals import interrupt_on_signals
from rl_core import files
from rl_core.config import Config
from rl_core.config.load import with_secrets
from rl_core.errors import InputError
from rl_core.model.setup import ModelSetup
from rl_core.run import checkpoints, history
from rl_core.run.checkpoints import BaseIdentity, Checkpoint
from rl_core.run.folder import RunFolder, SplitRule, claim

DRY_RUN_DIR = "TERCET_DRY_RUN_DIR"  # for a caller that reads the result


@dataclass
class _Prepared:
    """Holds the downloaded model, and the plan for this machine's devices."""

    model: ModelInfo
    base: BaseIdentity
    placement: Placement
    teacher: TeacherModel | None


def launch(
    config: Config, dry_run: bool = False, resume: bool = False, if_any: bool = False, address: Address | None = None
) -> None:
    """`if_any` resumes a run if the folder holds one. With an `address`, the trainer and inference run elsewhere."""
    interrupt_on_signals()
    if config.machines and not address:
        raise InputError(
            "this run spans machines. Add [slurm], use `rl k8s`, or start `rl orchestrator`, `rl trainer` and "
            "`rl inference` yourself. For this machine alone, add: --trainer.machines 0 --inference.machines 0"
        )
    config = with_secrets(config)
    console = RunConsole(config.max_steps)
    folder = _output_folder(config)
    if resume:
        _resume(config, console, address, by_scheduler=False)
    elif if_any and folder.is_run and folder.config.exists():
        _resume(config, console, address, by_scheduler=True)
    else:
        _begin(config, console, address, dry_run)


def _begin(config: Config, console: RunConsole, address: Address | None, dry_run: bool) -> None:
    if config.output_dir:
        try:
            _output_folder(config).check_free()  # before a long download
        except InputError as error:
            if not dry_run:
                raise
            console.warn(str(error))
    _check_before_download(config, console)
    config, start_from = _resolve_start(config, console)
    prepared = _prepare(config, trained_setup(start_from, config.model), console)
    _check_start(start_from, config, prepared.model)
    split_rule = _split_rule(config, start_from, prepared.model)
    assignment = replace(_assignment(config, prepared), start_from=start_from, dry_run=dry_run)

    stored_config = config
    if dry_run:
        scratch_dir = os.environ.get(DRY_RUN_DIR) or tempfile.mkdtemp(prefix="tercet-dry-run-")
        stored_config = config.model_copy(update={"output_dir": scratch_dir})
    with claim(stored_config, split_rule) as folder:
        console.say(f"run folder: {shown(folder.path)}")
        if not dry_run:
            variables.remember(folder, os.environ, os.getcwd())
        with summarised(config, folder, console):
            run_services(config, folder, prepared.model, prepared.placement, assignment, console, address)
        if dry_run:
            where = "" if config.is_sft else f" The rollouts are in {folder.eval_rollouts}"
            console.say(f"nothing was trained.{where}")


def _resume(config: Config, console: RunConsole, address: Address | None, by_scheduler: bool) -> None:
    """Nothing in the folder changes until every check has passed. A scheduler may also start a run over."""
    with suppress(InputError):  # a complete run needs no model. Any other says later what is wrong with it
        config = with_base_model(config)
    folder = find_run(config)
    with folder.locked():
        checkpoint = checkpoints.newest(folder, console.warn)
        if checkpoint:
            config = with_stored_adapter_shape(config, checkpoint.config)
        changes = check_settings(checkpoint, config) if checkpoint else []
        last_step = history.last_step(folder)
        has_result = folder.final.exists()
        if has_result:
            # A scheduler may start a run again that had stopped early. That run is complete too.
            complete_up_to = folder.read_config().max_steps if by_scheduler else last_step
            if config.max_steps <= complete_up_to:
                text = f"{shown(folder.path)} is complete at step {last_step}. To train it further, raise --max-steps."
                console.say(text)
                return
            if not folder.checkpoint(last_step).exists():
                raise nothing_to_resume(folder)
        if not checkpoint and not by_scheduler:
            raise nothing_to_resume(folder)

        _check_before_download(config, console)
        if checkpoint:
            prepared = _prepare(
                config, trained_setup(checkpoint.path, config.model), console, resumed=checkpoint.config
            )
            assignment = _from_checkpoint(config, prepared, checkpoint)
            console.say(f"resuming {shown(folder.path)} from step {checkpoint.step}")
        else:
            config, start_from = _resolve_start(config, console)
            prepared = _prepare(config, trained_setup(start_from, config.model), console)
            assignment = _from_the_start(config, prepared, start_from, folder)
            console.say(f"run folder: {shown(folder.path)}")
        for change in changes:
            console.say(f"changed: {change}", "yellow")
        if has_result:
            console.say(f"final/ moves to {shown(folder.adapters)}, and a new one is written at the end")

        step = assignment.step
        old_config = folder.config.read_text("utf-8-sig")
        release_weights(folder, [config.inference.url])
        rewind(folder, step)
        if checkpoint and changes:
            folder.sources.mkdir(exist_ok=True)
            files.replace_file(folder.sources / f"config-until-{step}.toml", checkpoint.config.to_toml().encode())
        folder.lay_out(config)

        was_complete = has_result and last_step == step
        with summarised(config, folder, console), undone_on_early_failure(folder, step, old_config, was_complete):
            run_services(config, folder, prepared.model, prepared.placement, assignment, console, address)


def _from_checkpoint(config: Config, prepared: _Prepared, checkpoint: Checkpoint) -> Assignment:
    if prepared.base.fingerprint != checkpoint.base.fingerprint:
        raise InputError(
            f'model "{config.model}" has other weights than the model that {checkpoint.path} was trained on, '
            f"which was in {checkpoint.base.folder}. Name that as --model, or start a new run."
        )
    return replace(_assignment(config, prepared), step=checkpoint.step)


def _from_the_start(config: Config, prepared: _Prepared, start_from: str, folder: RunFolder) -> Assignment:
    _check_start(start_from, config, prepared.model)
    split_rule = _split_rule(config, start_from, prepared.model)
    if split_rule != folder.split_rule():
        folder.mark(split_rule)  # the run begins only now
    return replace(_assignment(config, prepared), start_from=start_from)


def _assignment(config: Config, prepared: _Prepared) -> Assignment:
    if config.is_sft:
        return Assignment("orchestrator.sft", server_url=None, base=prepared.base)
    return Assignment("orchestrator", server_url=config.inference.url, base=prepared.base, teacher=prepared.teacher)


def _resolve_start(config: Config, console: RunConsole) -> tuple[Config, str]:
    resolved, start_from = resolve_start(config)
    if resolved.lora != config.lora:
        console.say(
            f"the adapter in {shown(Path(start_from))} has rank {resolved.lora.r} and alpha {resolved.lora.alpha:g}"
        )
    return resolved, start_from


def _check_start(start_from: str, config: Config, model: ModelInfo) -> None:
    """An adapter must have been trained on this model."""
    adapter = as_adapter(Path(start_from)) if start_from else None
    if adapter:
        check_base(adapter, config.model, model.folder)


def _split_rule(config: Config, start_from: str, model: ModelInfo) -> SplitRule:
    """A run that builds on another run's weights or data must hold out the same rows as that run."""
    sources = [start_from, str(model.folder)]
    if config.sft and config.is_sft:
        sources.append(config.sft.data)
    if config.teacher and config.serves_teacher:
        sources.append(config.teacher.model)
    return inherited_split_rule(Path(source).expanduser() for source in sources if source)


def _check_before_download(config: Config, console: RunConsole) -> None:
    check_teacher_key(config)
    if not config.machines:
        machine = find_machine()
        enforce(check_machine(config, machine), console.warn)
        usable_gpus(config, machine, billions_in_name(config.model))
    prepare_interpreters(config, console.say)


def _prepare(config: Config, trained: ModelSetup, console: RunConsole, resumed: Config | None = None) -> _Prepared:
    """`trained` is the set-up of the weights that the run goes on from, and `resumed` the config of a checkpoint."""
    teacher = describe_teacher(config)
    console.say(f"getting {config.model}")
    described = with_setup(describe_model(config.model, config.max_seq_len), config, trained)
    if resumed and described.setup.nf4 != trained.nf4:
        raise InputError("a resumed run must keep its quantization. Undo that, or start a new run with --start-from.")

    placement = NO_SERVICES  # if the run spans machines, each of the others places its own service
    if not config.machines:
        placement = place_with_teacher(config, find_machine(), described, teacher)
        check_placement(placement, console)
    with arriving(_output_folder(config)) if config.machines else nullcontext():
        model = fetch_model(config.model, config.max_seq_len, with_code=config.trust_remote_code)
    model = replace(model, setup=described.setup)
    if resumed and resumed.chat_template == config.chat_template:
        model = with_former_template(model, trained)
    else:
        model = with_chat_template(model, config, trained)
    say_setup(model, config, console.say)

    check_inference(config, placement, model, console.say)
    if freezes_experts(model, placement):
        console.warn("without a GPU, vLLM cannot reload routed experts, so they are frozen. The embedded engine can.")
    if teacher:
        console.say(
            f"getting the teacher's base model, {teacher.name}" if teacher.adapter else f"getting {teacher.name}"
        )
        teacher = fetch_teacher(teacher, config)
    base = BaseIdentity(str(model.folder), fingerprint(model.folder), model.multimodal)
    return _Prepared(model, base, placement, teacher)


def _output_folder(config: Config) -> RunFolder:
    return RunFolder(Path(config.output_dir or "").expanduser())
