"""Finds the run that `--resume` means, and decides whether it can go on with the settings given."""

import glob
import re
from itertools import pairwise
from pathlib import Path

from rl_core import files
from rl_core.checkpoints import Checkpoint
from rl_core.config import Config
from rl_core.config.keys import flatten
from rl_core.errors import InputError
from rl_core.run_folder import RunFolder, run_name

ADAPTER_SHAPE = ("lora.enabled", "lora.r", "lora.alpha", "lora.target_modules")
SAME_RUN = {"max_steps", "trainer.ranks"}  # differences that do not suggest another experiment


def with_run_config(arguments: list[str]) -> list[str]:
    """`--resume RUN` and `@ RUN/config.toml --resume` both mean that run, with the settings that it has stored."""
    at = arguments.index("--resume")
    named = [word for word in arguments[at + 1 : at + 2] if not word.startswith(("@", "--"))]
    rest = [word for word in arguments[:at] + arguments[at + 1 + len(named) :] if word != "--resume"]
    words = [part for word in rest for part in re.split(r"(?<=^@)(?=.)|(?<=^--output[-_]dir)=", word)]
    given = {flag.replace("_", "-"): value for flag, value in pairwise(words)}
    beside = Path(given.get("@", "")).expanduser()
    stored = [beside.parent] if beside.name == "config.toml" and RunFolder(beside.parent).stamp.exists() else []
    if named and Path(given.get("--output-dir", named[0])).resolve() != Path(named[0]).resolve():
        raise InputError(f"a run resumes in its own folder. For a new one with its weights: --start-from {named[0]}")
    if not (run := next(iter([*named, *filter(None, [given.get("--output-dir")]), *stored]), None)):
        if "@" not in given:
            raise InputError("name the run to continue, as in: rl --resume outputs/RUN, or: rl @ FILE --resume")
        return rest
    folder = _existing(Path(run).expanduser())
    return [*["@", str(folder.config)] * ("@" not in given), *rest, f"--output-dir={folder.path}"]


def find_run(config: Config) -> RunFolder:
    """Without output_dir, it is the newest run under outputs/ that has these settings."""
    if config.output_dir:
        return _existing(Path(config.output_dir).expanduser())
    stamps = Path("outputs").glob(f"{glob.escape(run_name(config))}-{'[0-9]' * 8}-*/config.toml")
    runs = [RunFolder(path.parent) for path in sorted(stamps, reverse=True)]
    runs = [run for run in runs if files.by_step(run.checkpoints) or run.final.exists()]
    if not runs:
        raise InputError(f'nothing to resume: no run named "{run_name(config)}" under outputs/ has a checkpoint.')
    same = [run for run in runs if changes(run.read_config(), config).keys() <= SAME_RUN]
    if not same and len(runs) > 1:
        names = ", ".join(str(run.path) for run in runs[:5])
        raise InputError(f"no run has just these settings. Say which to continue, as --resume RUN: {names}")
    return _existing((same or runs)[0].path)


def nothing_to_resume(folder: RunFolder) -> InputError:
    why = "kept no checkpoint" if folder.final.exists() else "ended before its first checkpoint"
    return InputError(f"nothing to resume: {folder.path} {why}. Start a new run, without --resume.")


def check_settings(checkpoint: Checkpoint, config: Config) -> list[str]:
    """Returns the changes that are allowed. The model's own files are compared once they are fetched."""
    changed = changes(checkpoint.config, config)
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
    if config.max_steps < checkpoint.step:
        raise InputError(f"max_steps = {config.max_steps}, but the run has reached step {checkpoint.step}. Raise it.")
    return list(lines.values())


def changes(stored: Config, config: Config) -> dict[str, tuple[object, object]]:
    def settings(config: Config) -> dict[str, object]:
        flat = flatten(config.model_dump(exclude_none=True, exclude={"output_dir"}))
        targets = sorted(set(config.lora.target_modules or ["all-linear"]))
        return flat | {"lora.target_modules": targets}

    old, new = settings(stored), settings(config)
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _existing(path: Path) -> RunFolder:
    folder = RunFolder(path.absolute())
    if (path / "checkpoint.json").exists():
        raise InputError(f"{path} is a checkpoint. Resume its run, or start a new one with --start-from {path}")
    if not folder.stamp.exists() and RunFolder(path.parent).stamp.exists():
        raise InputError(f"{path} is a part of a run. Name its folder: --resume {path.parent}")
    if not folder.stamp.exists():
        raise InputError(f"nothing to resume: {path} holds no run.")
    folder.check_format()
    return folder


def _shown(value: object) -> str:
    return "unset" if value is None else repr(value)
