"""Runs one training job on this machine, from a config to `final/`."""

import os
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rl import resume as resuming
from rl.adapters import starting_adapter
from rl.console import View
from rl.devices import find_machine
from rl.models import Model, billions_in_name, describe_model, fetch_model, fingerprint
from rl.placement import Placement, place, usable_gpus
from rl.preflight import check_inference, check_interpreters
from rl.processes import Processes
from rl.rewind import clear_unfinished, release_weights, rewind
from rl.services import services
from rl.supervisor import Supervisor, interrupt_on_signals
from rl_core import checkpoints, files
from rl_core.checkpoints import Base
from rl_core.config import Config
from rl_core.errors import InputError, Interrupted, RunError
from rl_core.run_folder import RunFolder, claim
from rl_core.service import Launch, is_disk_full


def launch(config: Config, dry_run: bool = False, resume: bool = False) -> None:
    interrupt_on_signals()
    view = View(config.max_steps)
    if resume:
        _resume(config, view)
    else:
        _begin(config, view, dry_run)


def _begin(config: Config, view: View, dry_run: bool) -> None:
    if config.output_dir:
        try:
            RunFolder(Path(config.output_dir).expanduser()).check_free()  # before a long download
        except InputError as error:
            if not dry_run:
                raise
            view.warn(str(error))
    model, base, placement = _prepare(config, view)
    start_from = starting_adapter(config)
    with claim(
        config.model_copy(update={"output_dir": tempfile.mkdtemp(prefix="tercet-dry-run-")}) if dry_run else config
    ) as folder:
        view.say(f"run folder: {shown(folder.path)}")
        with _ending(config, folder, view):
            run_services(config, folder, model, placement, view, base=base, dry_run=dry_run, start_from=start_from)
        if dry_run:
            view.say(f"nothing was trained. The rollouts are in {folder.eval_rollouts}")


def _resume(config: Config, view: View) -> None:
    """Nothing in the folder changes until every check has passed."""
    folder = resuming.find_run(config)
    with folder.locked():
        checkpoint = checkpoints.newest(folder, view.warn)
        changes = resuming.check_settings(checkpoint, config) if checkpoint else []
        if folder.final.exists() and config.max_steps <= (last := len([*files.read_rows(folder.metrics)])):
            view.say(f"{shown(folder.path)} is complete at step {last}. To train it further, raise --max-steps.")
            return
        if not checkpoint:
            raise resuming.nothing_to_resume(folder)
        model, base, placement = _prepare(config, view)
        if base.fingerprint != checkpoint.base.fingerprint:
            raise InputError(
                f'model "{config.model}" has other weights than the model that {checkpoint.path} was trained on, '
                f"which was in {checkpoint.base.folder}. Name that as --model, or start a new run."
            )
        view.say(f"resuming {shown(folder.path)} from step {checkpoint.step}")
        for change in changes:
            view.say(f"changed: {change}", "yellow")
        if folder.final.exists():
            view.say(f"final/ moves to {shown(folder.adapters)}, and a new one is written at the end")
        release_weights(folder, config.inference.url)
        rewind(folder, checkpoint.step)
        if changes:
            files.replace_file(
                folder.sources / f"config-until-{checkpoint.step}.toml", checkpoint.config.to_toml().encode()
            )
        folder.lay_out(config)
        with _ending(config, folder, view):
            run_services(config, folder, model, placement, view, base=base, step=checkpoint.step)


def _prepare(config: Config, view: View) -> tuple[Model, Base, Placement]:
    machine = find_machine()
    if machine.trouble and config.device != "cpu":
        view.warn(machine.trouble)
    usable_gpus(config, machine, billions_in_name(config.model))
    check_interpreters(config)
    view.say(f"getting {config.model}")
    placement = place(config, machine, describe_model(config.model, config.max_seq_len))
    announce(placement, view)  # before a long download
    model = fetch_model(config.model, config.max_seq_len, with_code=config.trust_remote_code)
    check_inference(config, placement)
    return model, Base(str(model.folder), fingerprint(model.folder), model.multimodal), placement


@contextmanager
def _ending(config: Config, folder: RunFolder, view: View) -> Iterator[None]:
    """Says how the run ended, and what it has left."""
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted(f"interrupted, without a new checkpoint. {_what_remains(folder)}".strip()) from None
    except Interrupted as error:
        raise Interrupted(f"{error} {_what_remains(folder) or 'No step was saved.'}") from None
    except RunError as error:
        raise type(error)(f"{error}\n{_what_remains(folder)}".strip()) from None
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise RunError(f"the disk that holds {folder.path} is full. Make room.\n{_what_remains(folder)}") from None
    view.summarise()
    if folder.final.exists():
        view.say(f"adapter: {shown(folder.final)}")
    if best := checkpoints.best_step(folder, config):
        view.say(f"best by eval: {shown(folder.checkpoint(best))}")


def announce(placement: Placement, view: View) -> None:
    """Without a GPU a shortage is a warning: the estimates assume the longest rollouts, and memory may be swapped."""
    if placement.shortage and (placement.trainer_gpus or placement.inference_gpus):
        raise InputError(placement.shortage)
    view.say(placement.describe())
    if placement.shortage:
        view.warn(placement.shortage)


def run_services(config: Config, folder: RunFolder, model: Model, placement: Placement, view: View, **job: Any) -> None:
    """Returns when the orchestrator has ended well. `job` holds further fields of the Launch."""
    interrupt_on_signals()
    try:
        with Processes(folder.reaper_lock) as processes, view:
            launch = Launch(
                run_dir=str(folder.path),
                model_dir=str(model.folder),
                socket_dir=processes.socket_dir,
                inference_address=config.inference.url or os.path.join(processes.socket_dir, "inference"),
                inference_device=placement.inference_device,
                trainer_device="cuda" if placement.trainer_gpus else "cpu",
                dtype=placement.dtype,
                sizes=placement.sizes,
                **job,
            )
            view.say("starting the services")
            planned = services(config, launch, placement, model)
            Supervisor(config, launch, planned, processes, view).run(placement.shares_a_gpu)
    finally:
        with suppress(OSError):
            clear_unfinished(folder)
            release_weights(folder, config.inference.url)


def _what_remains(folder: RunFolder) -> str:
    if folder.final.exists():
        return f"The adapter is in {shown(folder.final)}"
    if step := max(files.by_step(folder.checkpoints), default=0):
        return f"Step {step} is saved. Continue with: rl --resume {shlex.quote(str(shown(folder.path)))}"
    return ""


def shown(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
