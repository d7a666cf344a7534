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

from rl.models.model_info import fetch_folder
from rl_core import files
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.run import checkpoints, history
from rl_core.run.checkpoints import ADAPTER_CONFIG as CONFIG
from rl_core.run.checkpoints import ADAPTER_WEIGHTS as WEIGHTS
from rl_core.run.folder import RunFolder, SplitRule


@dataclass
class StoredAdapter:
    folder: Path
    base: str
    rank: int

    def copy_for_serving(self, weights_dir: Path, multimodal: bool) -> str:
        """Returns the copy's name, which is new to any server."""
        target = weights_dir / f"adapter-{uuid.uuid4().hex[:12]}"
        target.mkdir()
        shutil.copyfile(self.folder / CONFIG, target / CONFIG)
        data = (self.folder / WEIGHTS).read_bytes()
        (target / WEIGHTS).write_bytes(_with_text_prefix(data) if multimodal else data)
        return target.name


def weights_of_run(run: RunFolder) -> Path:
    """Its final weights, or else its newest checkpoint."""
    if run.final.exists():
        twin = run.checkpoint(history.last_step(run))
        with suppress(OSError, ValueError):  # then there is nothing to check it by
            if not checkpoints.is_copy(run.final, twin):
                raise InputError(f"{run.final} is not as it was written. Name the checkpoint that it copies: {twin}")
        return run.final
    if not (checkpoint := checkpoints.newest(run, lambda text: print(f"warning: {text}", file=sys.stderr))):
        raise InputError(f"{run.path} is a run with neither final/ nor a checkpoint.")
    print(f"warning: {run.path} is not complete, so its checkpoint of step {checkpoint.step} is used.", file=sys.stderr)
    return checkpoint.path


def find_weights(name: str) -> Path:
    """The folder of a model or an adapter. A run stands for its weights."""
    folder = fetch_folder(name)
    if (run := RunFolder(folder)).is_run:
        return weights_of_run(run)
    if (folder / checkpoints.MANIFEST).exists():
        checkpoints.Checkpoint(folder)  # which checks its files
    return folder


def run_of(weights: Path) -> RunFolder | None:
    """The run whose final/, checkpoint or snapshot this is."""
    folder = weights.resolve()
    if folder.name != "final" and folder.parent.name not in ("checkpoints", "adapters"):
        return None
    run = RunFolder(folder.parent if folder.name == "final" else folder.parents[1])
    return run if run.is_run else None


def inherited_split_rule(folders: Iterable[Path | None]) -> SplitRule:
    """Weights and rollouts keep the split of their run, so that no row which they have seen is called held out."""
    rules = (_split_rule(folder) for folder in folders if folder and folder.is_dir())
    return next(filter(None, rules), "by-row")


def _split_rule(folder: Path) -> SplitRule | None:
    if run := RunFolder(folder) if RunFolder(folder).is_run else run_of(folder):
        return run.split_rule()
    if origin := files.read_object(folder / checkpoints.ORIGIN):
        return origin["split"]
    card = folder / "README.md"  # an export of a run in folder format 1 has only its model card to tell it by
    return "drawn" if card.is_file() and b"trained with Tercet for" in card.read_bytes() else None


def as_adapter(folder: Path) -> StoredAdapter | None:
    """None for a whole model."""
    if not (folder / CONFIG).exists() or (folder / "config.json").exists():
        return None
    try:
        stored = json.loads((folder / CONFIG).read_bytes())
        safe_open(folder / WEIGHTS, "numpy")
        return StoredAdapter(folder, str(stored["base_model_name_or_path"]), int(stored["r"]))
    except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
        raise InputError(f"{folder} is not a whole LoRA adapter in safetensors: {error!r}") from None


def starting_weights(config: Config) -> str:
    """The folder that `start_from` names, or "" if it is unset."""
    if not (name := config.start_from):
        return ""
    folder = find_weights(name) if Path(name).expanduser().is_dir() else None
    if not folder or not ((adapter := as_adapter(folder)) or (folder / "config.json").exists()):
        raise InputError(f'start_from = "{name}" is not the folder of a run, a checkpoint or a PEFT adapter.')
    if not adapter:
        if config.lora.enabled:
            raise InputError(
                f'start_from = "{name}" is a whole model. To put an adapter on it, set model = "{folder}".'
            )
        return str(folder)
    if not config.lora.enabled:
        raise InputError(f'start_from = "{name}" is an adapter. Merge it with `rl export --merge`, and name that.')
    stored = json.loads((adapter.folder / CONFIG).read_bytes())
    if any(stored.get(key) for key in ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern")):
        raise InputError(f'start_from = "{name}": only plain LoRA with one rank and one alpha is supported.')
    if (adapter.rank, stored.get("lora_alpha")) != (config.lora.r, config.lora.alpha):
        raise InputError(
            f'start_from = "{name}" needs lora.r = {adapter.rank} and lora.alpha = {stored.get("lora_alpha")}.'
        )
    return str(folder)


def _with_text_prefix(data: bytes) -> bytes:
    """vLLM would silently ignore keys without it. They are all in the file's header: a length, then JSON."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end].replace(b'"base_model.model.model.layers.', b'"base_model.model.model.language_model.layers.')
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + data[end:]
