"""Finds the weights that the user names, and lays an adapter out as the inference server needs it."""

import json
import shutil
import sys
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from rl.models.hub import fetch_folder, holds_adapter
from rl.models.safetensors_header import read_header, write_header
from rl_core import files
from rl_core.errors import InputError
from rl_core.model.weight_names import adapted_layers, lacks_text_prefix, with_text_prefix
from rl_core.run import checkpoints, history
from rl_core.run.checkpoints import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from rl_core.run.folder import RunFolder, SplitRule


@dataclass
class StoredAdapter:
    """Describes a folder that holds a LoRA adapter in PEFT's format."""

    folder: Path
    base: str  # the name of its base model
    rank: int

    def layer_paths(self) -> list[str]:
        with safe_open(self.folder / ADAPTER_WEIGHTS, "numpy") as file:
            return adapted_layers(list(file.keys()))

    def layer_names(self) -> list[str]:
        """Returns the last part of each adapted layer's name, such as "q_proj"."""
        return sorted({path.rpartition(".")[2] for path in self.layer_paths()})

    def copy_for_serving(self, weights_dir: Path, multimodal: bool) -> str:
        """Copies the adapter into `weights_dir`. Returns the copy's name, which is new to any server."""
        target = weights_dir / f"adapter-{uuid.uuid4().hex[:12]}"
        target.mkdir()
        shutil.copyfile(self.folder / ADAPTER_CONFIG, target / ADAPTER_CONFIG)
        if multimodal:
            _copy_with_text_prefix(self.folder / ADAPTER_WEIGHTS, target / ADAPTER_WEIGHTS)
        else:
            shutil.copyfile(self.folder / ADAPTER_WEIGHTS, target / ADAPTER_WEIGHTS)
        return target.name


def find_weights(name: str) -> Path:
    """Returns the folder of the model or the adapter that `name` means. A run's folder stands for its weights."""
    folder = fetch_folder(name)
    run = RunFolder(folder)
    if run.is_run:
        return weights_of_run(run)
    if (folder / checkpoints.MANIFEST).exists():
        checkpoints.Checkpoint(folder)  # raises if its files are damaged
    return folder


def weights_of_run(run: RunFolder) -> Path:
    """Returns the run's final weights, or else its newest checkpoint."""
    if run.final.exists():
        original = run.checkpoint(history.last_step(run))
        with suppress(OSError, ValueError):  # without that checkpoint there is nothing to compare with
            if not checkpoints.is_copy(run.final, original):
                raise InputError(
                    f"{run.final} is not as it was written. Name the checkpoint that it copies: {original}"
                )
        return run.final
    checkpoint = checkpoints.newest(run, _warn)
    if not checkpoint:
        raise InputError(f"{run.path} is a run with neither final/ nor a checkpoint.")
    _warn(f"{run.path} is not complete, so its checkpoint of step {checkpoint.step} is used.")
    return checkpoint.path


def run_of(weights: Path) -> RunFolder | None:
    """Returns the run whose final/, checkpoint or snapshot the folder is, if any."""
    folder = weights.resolve()
    if folder.name == "final":
        run = RunFolder(folder.parent)
    elif folder.parent.name in ("checkpoints", "adapters"):
        run = RunFolder(folder.parent.parent)
    else:
        return None
    return run if run.is_run else None


def inherited_split_rule(folders: Iterable[Path | None]) -> SplitRule:
    """Returns the rule that split off the held-out rows in the first run that one of the folders came from.

    Weights and rollouts keep the split of their run, so that no row which they have seen is called held out.
    """
    for folder in folders:
        if folder and folder.is_dir():
            rule = _split_rule(folder)
            if rule:
                return rule
    return "by-row"


def _split_rule(folder: Path) -> SplitRule | None:
    run = RunFolder(folder) if RunFolder(folder).is_run else run_of(folder)
    if run:
        return run.split_rule()
    origin = files.read_object(folder / checkpoints.ORIGIN)
    if origin:
        return origin["split"]
    # An export of a run in folder format 1 has only its model card to tell it by.
    model_card = folder / "README.md"
    if model_card.is_file() and b"trained with Tercet for" in model_card.read_bytes():
        return "drawn"
    return None


def as_adapter(folder: Path) -> StoredAdapter | None:
    """Returns the adapter in the folder, or None if it holds a full model."""
    if not holds_adapter(folder):
        return None
    try:
        adapter_config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        safe_open(folder / ADAPTER_WEIGHTS, "numpy")  # raises if the file is missing or damaged
        return StoredAdapter(folder, str(adapter_config["base_model_name_or_path"]), int(adapter_config["r"]))
    except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
        raise InputError(f"{folder} is not a whole LoRA adapter in safetensors: {error!r}") from None


def _copy_with_text_prefix(source: Path, target: Path) -> None:
    """Copies an adapter's file under the names that vLLM looks for. It loads no tensor, and so needs no torch."""
    with source.open("rb") as reader, target.open("wb") as writer:
        header = {}
        for name, entry in read_header(reader).items():
            served_name = with_text_prefix(name) if lacks_text_prefix(name) else name
            header[served_name] = entry
        write_header(writer, header)
        shutil.copyfileobj(reader, writer)


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)
