"""Finds a PEFT adapter that the user names, and lays it out as the inference server needs it."""

import json
import shutil
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from rl.models import fetch_folder
from rl_core import checkpoints
from rl_core.checkpoints import ADAPTER_CONFIG as CONFIG
from rl_core.checkpoints import ADAPTER_WEIGHTS as WEIGHTS
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.run_folder import RunFolder


@dataclass
class Adapter:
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
        return run.final
    if not (checkpoint := checkpoints.newest(run, lambda text: print(f"warning: {text}", file=sys.stderr))):
        raise InputError(f"{run.path} is a run with neither final/ nor a checkpoint.")
    print(f"warning: {run.path} is not complete, so its checkpoint of step {checkpoint.step} is used.", file=sys.stderr)
    return checkpoint.path


def find_adapter(name: str) -> Adapter | None:
    """None for a whole model."""
    folder = fetch_folder(name)
    if (run := RunFolder(folder)).stamp.exists():
        folder = weights_of_run(run)
    elif (folder / checkpoints.MANIFEST).exists():
        checkpoints.Checkpoint(folder)  # which checks its files
    if not (folder / CONFIG).exists() or (folder / "config.json").exists():
        return None
    try:
        stored = json.loads((folder / CONFIG).read_bytes())
        safe_open(folder / WEIGHTS, "numpy")
        return Adapter(folder, str(stored["base_model_name_or_path"]), int(stored["r"]))
    except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
        raise InputError(f"{name} is not a whole LoRA adapter in safetensors: {error!r}") from None


def starting_adapter(config: Config) -> str:
    """The weights that `start_from` names, or "" if it is unset."""
    if not (name := config.start_from):
        return ""
    if not Path(name).expanduser().is_dir() or not (adapter := find_adapter(name)):
        raise InputError(f'start_from = "{name}" is not the folder of a run, a checkpoint or a PEFT adapter.')
    stored = json.loads((adapter.folder / CONFIG).read_bytes())
    if any(stored.get(key) for key in ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern")):
        raise InputError(f'start_from = "{name}": only plain LoRA with one rank and one alpha is supported.')
    if (adapter.rank, stored.get("lora_alpha")) != (config.lora.r, config.lora.alpha):
        raise InputError(
            f'start_from = "{name}" needs lora.r = {adapter.rank} and lora.alpha = {stored.get("lora_alpha")}.'
        )
    return str(adapter.folder / WEIGHTS)


def _with_text_prefix(data: bytes) -> bytes:
    """vLLM would silently ignore keys without it. They are all in the file's header: a length, then JSON."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end].replace(b'"base_model.model.model.layers.', b'"base_model.model.model.language_model.layers.')
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + data[end:]
