"""Writes a run's weights as a PEFT adapter, or as a standalone model."""

import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

from rl.export.model_card import model_card
from rl.export.push import HubRepository, check_can_push, check_names_no_path
from rl.models.bases import base_folder, recorded_base
from rl.models.find_weights import StoredAdapter, as_adapter, find_weights, inherited_split_rule, weights_of_run
from rl.models.model_info import describe_model
from rl.printing import print_warning
from rl.services.commands import START
from rl_core import files
from rl_core.config import Config
from rl_core.config.load import apply_env_files
from rl_core.errors import InputError, RunError
from rl_core.model import weight_names
from rl_core.model.preprocessing import load_tokenizer, save_preprocessing, stop_string
from rl_core.model.setup import ModelSetup
from rl_core.run import checkpoints, history
from rl_core.run.checkpoints import Checkpoint
from rl_core.run.folder import RunFolder, check_outside_runs


@dataclass
class SavedWeights:
    """The weights of one step of a run."""

    run: RunFolder
    folder: Path
    adapter: StoredAdapter | None  # None after a full fine-tune
    config: Config  # that they were trained with
    step: int


def export_and_push(run: Path, output: Path | None, push: str, public: bool, **options: Any) -> None:
    """Uploads the export to the Hub. Without `output`, no copy stays here."""
    check_can_push(push)
    adapter = find_saved_weights(run.expanduser().resolve(), options["step"]).adapter
    if adapter and not options["merge"]:
        check_names_no_path(adapter.base)
    repository = HubRepository.prepare(push, public)  # before a long merge
    with tempfile.TemporaryDirectory(prefix=".push-", dir=None if output else ".") as scratch:
        folder = output.expanduser() if output else Path(scratch, "export")
        export(run, folder, quiet=not output, **options)
        readme = folder / "README.md"
        readme.write_text(readme.read_text("utf-8").replace("THIS_FOLDER", repository.name), encoding="utf-8")
        retry = f"Try again with: {shlex.join(['hf', 'upload', repository.name, str(output), '.'])}" if output else ""
        repository.upload(folder, retry)


def export(
    run: Path, output: Path, merge: bool = False, step: str | None = None, dtype: str | None = None, quiet: bool = False
) -> None:
    """Writes the weights and a model card to `output`, which appears only once it is complete.

    `run` is a run folder, or one of its checkpoints or adapters. `step` is a number, "best" or "final".
    """
    target = output.expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{output} is not empty. Name a new folder.")
    check_outside_runs(target, "--output")
    weights = find_saved_weights(run.expanduser().resolve(), step)
    if weights.adapter and dtype and not merge:
        raise InputError("--dtype is for --merge. An adapter is always float32.")
    if weights.adapter and _is_untrained(weights.folder):
        print_warning(f"{weights.folder} is untrained, so the export equals the base model.")

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as scratch:
            staged = Path(scratch, "export")
            with _failing_if_removed(weights.folder):
                kind = _write_weights(weights, staged, merge, dtype or "float32")
            _write_description(weights, staged, standalone=merge or not weights.adapter)
            staged.replace(target)
    except OSError as error:
        raise RunError(f"cannot write {output}: {error.strerror}.") from None
    if not quiet:
        print(f"wrote the {kind} of step {weights.step} to {output}")


def find_saved_weights(path: Path, step: str | None) -> SavedWeights:
    run, folder = _locate(path, step)
    adapter = as_adapter(find_weights(str(folder)))
    if not (adapter or (folder / "config.json").exists()):
        raise InputError(f"{folder} is damaged: its config is missing.")
    if (folder / checkpoints.MANIFEST).exists():
        checkpoint = Checkpoint(folder)
        return SavedWeights(run, folder, adapter, checkpoint.config, checkpoint.step)
    _, _, number = folder.name.rpartition("step_")
    trained_steps = int(number) if number.isdecimal() else history.last_step(run)
    return SavedWeights(run, folder, adapter, run.read_config(), trained_steps)


def _locate(path: Path, step: str | None) -> tuple[RunFolder, Path]:
    """Returns the run that `path` is or lies in, and the folder of the weights."""
    if RunFolder(path).is_run:
        run = RunFolder(path)
        run.check_format()
        return run, _folder_of_step(run, step or "final")

    enclosing_runs = [RunFolder(parent) for parent in path.parents[:2] if RunFolder(parent).is_run]
    is_checkpoint = (path / checkpoints.MANIFEST).exists()
    if not (is_checkpoint or (enclosing_runs and any(path.glob("*config.json")))):
        raise InputError(f"{path} is neither a run folder, nor a checkpoint or an adapter of one.")
    if step is not None:
        raise InputError(f"--step chooses within a run folder, but {path} is already one step.")
    if enclosing_runs:
        return enclosing_runs[0], path
    return RunFolder(path), path  # a checkpoint that was copied out of its run


def _folder_of_step(run: RunFolder, step: str) -> Path:
    if step == "final":
        return weights_of_run(run)
    if step == "best":
        best = history.best_step(run, run.read_config())
        if best is None:
            advice = "Without [eval], only the last step of a complete run has one."
            raise InputError(f"--step best: no checkpoint of {run.path} has a sound eval. {advice}")
        return run.checkpoint(best)
    saved = files.by_step(run.adapters) | files.by_step(run.checkpoints)
    if not (step.isdecimal() and int(step) in saved):
        listed = ", ".join(map(str, sorted(saved))) or "none"
        raise InputError(f"--step {step}: the saved steps of {run.path} are: {listed}.")
    return saved[int(step)]


def _is_untrained(adapter_folder: Path) -> bool:
    """Tells whether every up projection of the adapter is still zero, as it is before the first update."""
    tensors = load_file(adapter_folder / checkpoints.ADAPTER_WEIGHTS)
    for layer in weight_names.adapted_layers(list(tensors)):
        _, up_projection = weight_names.lora_names(layer)
        if tensors[up_projection].any():
            return False
    return True


@contextmanager
def _failing_if_removed(folder: Path) -> Iterator[None]:
    """Raises if a live run has pruned the folder meanwhile. Reading it may have failed, or merely found fewer files."""
    try:
        yield
    finally:
        if not folder.exists():
            raise RunError(f"{folder} was removed while it was read, as a live run does with old steps. Try again.")


def _write_weights(weights: SavedWeights, target: Path, merge: bool, dtype: str) -> str:
    """Writes the weights to `target`, and returns what to call them."""
    if not weights.adapter:
        _copy_model(weights.folder, target, dtype)
        return "model"
    if merge:
        _merge_adapter(weights.adapter, weights.config, target, dtype)
        return "merged model"
    _copy_adapter(weights.adapter, target)
    _add_preprocessing(weights.adapter, weights.config, target)
    return "adapter"


def _write_description(weights: SavedWeights, target: Path, standalone: bool) -> None:
    checkpoints.note_origin(target, recorded_base(weights.folder), inherited_split_rule([weights.folder]))
    readme = target / "README.md"
    setup = ModelSetup.of(weights.folder)
    stop = ""
    if setup.chat_template and (target / "tokenizer_config.json").exists():
        stop = stop_string(load_tokenizer(target, setup, weights.config.trust_remote_code))
    readme.write_text(model_card(weights.run, weights.config, weights.step, standalone, setup, stop), encoding="utf-8")
    for file in target.glob("*.safetensors"):  # safetensors ignores the umask
        shutil.copymode(readme, file)


def _copy_model(source: Path, target: Path, dtype: str) -> None:
    if dtype == "float32":
        checkpoints.copy_weights(source, target)
        return
    status = subprocess.run([*START, "trainer.weights.convert", source, target, dtype]).returncode
    if status:
        raise RunError(f"converting failed with status {status}.")


def _merge_adapter(adapter: StoredAdapter, config: Config, target: Path, dtype: str) -> None:
    apply_env_files([path for path in config.env_file if Path(path).exists()])
    base = base_folder(adapter, config.trust_remote_code)
    arguments = [str(base), str(adapter.folder), str(target), dtype, str(config.trust_remote_code)]
    status = subprocess.run([*START, "trainer.weights.merge", *arguments], stdin=subprocess.DEVNULL).returncode
    if status == -signal.SIGKILL:
        raise RunError(f"merging failed with status {status}. It needs 4 bytes of memory for each parameter.")
    if status:
        raise RunError(f"merging failed with status {status}.")


def _copy_adapter(adapter: StoredAdapter, target: Path) -> None:
    checkpoints.copy_weights(adapter.folder, target)
    base = recorded_base(adapter.folder) or describe_model(adapter.base, 0)
    if base.multimodal and any(
        weight_names.lacks_text_prefix(weight_names.PEFT_PREFIX + path) for path in adapter.layer_paths()
    ):
        copy_name = adapter.copy_for_serving(target, multimodal=True)
        shutil.move(target / copy_name, target / "vllm")
        print("vLLM names this model's layers differently, and would ignore the adapter. Give it the folder vllm/.")


def _add_preprocessing(adapter: StoredAdapter, config: Config, target: Path) -> None:
    """Saves the tokenizer, the template and any processor. The adapter is worth having even if its base is gone."""
    setup = ModelSetup.of(adapter.folder)
    apply_env_files([path for path in config.env_file if Path(path).exists()])
    try:
        base = base_folder(adapter, config.trust_remote_code)
    except InputError as error:
        print_warning(f"the export has no tokenizer: {error}")
        return
    save_preprocessing(base, setup, target, config.trust_remote_code)
