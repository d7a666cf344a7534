"""Finds the run that `--resume` means, and decides whether it can go on with the settings given."""

import glob
import tomllib
from pathlib import Path

from rl_core import files
from rl_core.config import Config, Lora
from rl_core.config.keys import flatten
from rl_core.config.sources import ConfigSource, read_file
from rl_core.errors import InputError
from rl_core.run.checkpoints import Checkpoint
from rl_core.run.folder import RunFolder, run_name

ADAPTER_SHAPE = ("lora.enabled", "lora.r", "lora.alpha", "lora.target_modules")
SAME_RUN = {"max_steps", "trainer.ranks"}  # differences that do not suggest another experiment
# A config file decides these anew, since they say where a run goes and not what it learns.
WHERE_IT_RUNS = ("device", "env_file", "trainer", "inference", "wandb", "slurm", "k8s")
DATE = "[0-9]" * 8  # as a glob


def find_run(config: Config) -> RunFolder:
    """Without output_dir, it is the newest run under outputs/ that has these settings."""
    if config.output_dir:
        return run_to_resume(Path(config.output_dir).expanduser())
    stored_configs = Path("outputs").glob(f"{glob.escape(run_name(config))}-{DATE}-*/config.toml")
    runs = [RunFolder(path.parent) for path in sorted(stored_configs, reverse=True)]
    runs = [run for run in runs if files.by_step(run.checkpoints) or run.final.exists()]
    if not runs:
        raise InputError(f'nothing to resume: no run named "{run_name(config)}" under outputs/ has a checkpoint.')
    same = []
    for run in runs:
        stored = run.read_config()
        if changes(stored, with_stored_adapter_shape(config, stored)).keys() <= SAME_RUN:
            same.append(run)
    if not same:
        names = ", ".join(str(run.path) for run in runs[:5])
        raise InputError(f"no run has these settings. Say which to continue, as --resume RUN: {names}")
    return run_to_resume(same[0].path)


def stored_settings(folder: RunFolder, config: Config) -> ConfigSource:
    """Returns the run's settings, to lie beneath those of `config`, so that one which nobody names stays as it was."""
    stored = read_file(folder.config)
    stored.is_file = False  # which says that the user named it. Their own file may be another tool's
    for key in WHERE_IT_RUNS:
        stored.table.pop(key, None)
    for key in ("loss", "advantage"):  # another function has other arguments
        given = getattr(config, key)
        before = stored.table.get(key, {})
        if "name" in given.model_fields_set and given.name != before.get("name"):
            stored.table[key] = {name: value for name, value in before.items() if name not in ("args", "average")}
    return stored


def with_stored_adapter_shape(config: Config, stored: Config) -> Config:
    """A run that started from an adapter took its shape from that, and keeps it where the config has the default."""
    if not stored.start_from:
        return config
    keys = [key for key in ("r", "alpha", "target_modules") if getattr(config.lora, key) == getattr(Lora(), key)]
    return config.model_copy(update={"lora": config.lora.model_copy(update=stored.lora.model_dump(include=set(keys)))})


def nothing_to_resume(folder: RunFolder) -> InputError:
    if folder.final.exists():
        return InputError(
            f"nothing to resume: {folder.path} kept no checkpoint of its last step. "
            f"Start a new run from its weights, with --start-from {folder.path}"
        )
    return InputError(
        f"nothing to resume: {folder.path} ended before its first checkpoint. Start a new run, without --resume."
    )


def check_settings(checkpoint: Checkpoint, config: Config) -> list[str]:
    """Returns the changes that are allowed. The model's own files are compared once they are fetched."""
    changed = changes(checkpoint.config, config, without_credentials=True)
    lines = {key: f"{key}: {_shown(old)} -> {_shown(new)}" for key, (old, new) in changed.items()}
    if checkpoint.config.is_sft != config.is_sft:
        raise InputError(
            f"SFT and RL cannot continue one another. Start a new run, with --start-from {checkpoint.path}"
        )
    refused = [key for key in ADAPTER_SHAPE if key in changed]
    if "model" in changed and not Path(config.model).expanduser().is_dir():
        refused.append("model")
    if refused:
        raise InputError(
            f"a resumed run must keep its model and its adapter's shape, but these differ from {checkpoint.path}:\n"
            + "".join(f"  {lines[key]}\n" for key in refused)
            + "Undo that, or start a new run."
        )
    if checkpoint.config.optimizer.name != config.optimizer.name:
        raise InputError(
            f"a resumed run must keep its optimizer, whose state is in {checkpoint.path}, but "
            f"{lines['optimizer.name']}. Undo that, or start a new run with --start-from {checkpoint.path}"
        )
    if config.max_steps < checkpoint.step:
        raise InputError(f"max_steps = {config.max_steps}, but the run has reached step {checkpoint.step}. Raise it.")
    return list(lines.values())


def changes(stored: Config, config: Config, without_credentials: bool = False) -> dict[str, tuple[object, object]]:
    """Returns the old and the new value of each setting that differs, by its dotted key."""

    def settings(config: Config) -> dict[str, object]:
        text = config.model_copy(update={"output_dir": None}).to_toml(to_pass_on=without_credentials)
        targets = sorted(set(config.lora.target_modules or ["all-linear"]))
        return flatten(tomllib.loads(text)) | {"lora.target_modules": targets}

    old = settings(stored)
    new = settings(config)
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def run_to_resume(path: Path) -> RunFolder:
    """Returns the run in this folder, or says what the folder is instead."""
    folder = RunFolder(path.absolute())
    if (path / "checkpoint.json").exists():
        raise InputError(f"{path} is a checkpoint. Resume its run, or start a new one with --start-from {path}")
    if not folder.is_run and RunFolder(path.parent).is_run:
        raise InputError(f"{path} is a part of a run. Name its folder: --resume {path.parent}")
    if not folder.is_run:
        raise InputError(f"nothing to resume: {path} holds no run.")
    if folder.task.exists():
        raise InputError(f"nothing to resume: {path} holds no training run, but an eval or a search for a prompt.")
    folder.check_format()
    return folder


def _shown(value: object) -> str:
    return "unset" if value is None else repr(value)
