"""`rl export`: a run's weights as a PEFT adapter, or merged into a standalone model."""

import argparse
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors.numpy import load_file

from rl.export.model_card import model_card
from rl.models.bases import base_folder, recorded_base
from rl.models.find_weights import StoredAdapter, as_adapter, find_weights, inherited_split_rule, weights_of_run
from rl.models.model_info import describe_model
from rl.services.commands import START
from rl_core import files
from rl_core.config import Config
from rl_core.config.load import apply_env_files
from rl_core.errors import InputError, RunError
from rl_core.run import checkpoints, history
from rl_core.run.checkpoints import Checkpoint
from rl_core.run.folder import RunFolder, check_outside_runs


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rl export", description="Writes a run's adapter, or a standalone model.", allow_abbrev=False
    )
    add = parser.add_argument
    add("run", metavar="RUN", type=Path, help="a run folder, or one of its checkpoints or adapters")
    add("--output", metavar="DIR", type=Path, required=True, help="a new or empty folder")
    add("--merge", action="store_true", help="merge the adapter into the base model, and add its tokenizer")
    add("--step", metavar="N", help='a saved step, or "best" by eval (default: final/, else the newest checkpoint)')
    add(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="of a standalone model (default: float32, which rounds nothing away)",
    )
    return parser


def export_command(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    given, output = options.run.expanduser().resolve(), options.output.expanduser().resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{options.output} is not empty. Name a new folder.")
    check_outside_runs(output, "--output")
    run, source = _locate(given, options.step)
    adapter = as_adapter(find_weights(str(source)))
    if not (adapter or (source / "config.json").exists()):
        raise InputError(f"{source} is damaged: its config is missing.")
    if adapter and options.dtype and not options.merge:
        raise InputError("--dtype is for --merge. An adapter is always float32.")
    own = Checkpoint(source) if (source / checkpoints.MANIFEST).exists() else None
    config = own.config if own else run.read_config()
    step = own.step if own else _step_of(run, source)
    if adapter and not any(
        tensor.any() for name, tensor in load_file(source / checkpoints.ADAPTER_WEIGHTS).items() if "lora_B" in name
    ):
        print(f"warning: {source} is untrained, so the export equals the base model.", file=sys.stderr)

    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}-", dir=output.parent) as scratch:
            made = Path(scratch, "export")
            with _unless_removed(source):
                if not adapter:
                    _copy_model(source, made, options.dtype)
                elif options.merge:
                    apply_env_files([path for path in config.env_file if Path(path).exists()])
                    _merge(adapter, base_folder(adapter, config.trust_remote_code), made, config, options.dtype)
                else:
                    _copy(adapter, made)
            checkpoints.note_origin(made, recorded_base(source), inherited_split_rule([source]))
            (made / "README.md").write_text(
                model_card(run, config, step, options.merge or not adapter), encoding="utf-8"
            )
            for file in made.glob("*.safetensors"):  # safetensors ignores the umask
                shutil.copymode(made / "README.md", file)
            made.replace(output)
    except OSError as error:
        raise RunError(f"cannot write {options.output}: {error.strerror}.") from None
    what = "model" if not adapter else "merged model" if options.merge else "adapter"
    print(f"wrote the {what} of step {step} to {options.output}")


@contextmanager
def _unless_removed(source: Path) -> Iterator[None]:
    """A live run prunes its checkpoints. Reading one may then fail, or merely find fewer files."""
    try:
        yield
    finally:
        if not source.exists():
            raise RunError(f"{source} was removed while it was read, as a live run does with old steps. Try again.")


def _locate(given: Path, step: str | None) -> tuple[RunFolder, Path]:
    run = RunFolder(given)
    if run.is_run:
        run.check_format()
        return run, weights_of_run(run) if step in (None, "final") else _saved_step(run, str(step))
    inside = [RunFolder(parent) for parent in given.parents[:2] if RunFolder(parent).is_run]
    if not ((given / checkpoints.MANIFEST).exists() or (inside and any(given.glob("*config.json")))):
        raise InputError(f"{given} is neither a run folder, nor a checkpoint or an adapter of one.")
    if step is not None:
        raise InputError(f"--step chooses within a run folder, but {given} is already one step.")
    return (inside or [run])[0], given


def _saved_step(run: RunFolder, step: str) -> Path:
    if step == "best":
        if (best := history.best_step(run, run.read_config())) is None:
            raise InputError(f"--step best: no checkpoint of {run.path} has a sound eval. That takes [eval].")
        return run.checkpoint(best)
    held = files.by_step(run.adapters) | files.by_step(run.checkpoints)
    if not (path := held.get(int(step) if step.isdecimal() else -1)):
        raise InputError(
            f"--step {step}: the saved steps of {run.path} are: {', '.join(map(str, sorted(held))) or 'none'}."
        )
    return path


def _step_of(run: RunFolder, source: Path) -> int:
    number = source.name.rpartition("step_")[2]
    return int(number) if number.isdecimal() else history.last_step(run)


def _merge(adapter: StoredAdapter, base: Path, target: Path, config: Config, dtype: str | None) -> None:
    job = [str(base), str(adapter.folder), str(target), dtype or "float32", str(config.trust_remote_code)]
    if status := subprocess.run([*START, "trainer.weights.merge", *job], stdin=subprocess.DEVNULL).returncode:
        hint = " It needs 4 bytes of memory for each parameter." * (status == -signal.SIGKILL)
        raise RunError(f"merging failed with status {status}.{hint}")


def _copy_model(source: Path, target: Path, dtype: str | None) -> None:
    if dtype in (None, "float32"):
        checkpoints.copy_weights(source, target)
    elif status := subprocess.run([*START, "trainer.weights.convert", source, target, str(dtype)]).returncode:
        raise RunError(f"converting failed with status {status}.")


def _copy(adapter: StoredAdapter, target: Path) -> None:
    checkpoints.copy_weights(adapter.folder, target)
    base = recorded_base(adapter.folder)
    if base.multimodal if base else describe_model(adapter.base, 0).multimodal:
        shutil.move(target / adapter.copy_for_serving(target, multimodal=True), target / "vllm")
        print("vLLM names this model's layers differently, and would ignore the adapter. Give it the folder vllm/.")
