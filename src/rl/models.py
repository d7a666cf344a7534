"""Gets the model's files once, for all services, and reads what placement needs from them."""

import json
import math
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import disable_progress_bars
from safetensors import SafetensorError, safe_open

from rl_core.errors import InputError

FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]
OTHER_FORMATS = ["*/*", "consolidated*"]
EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class Model:
    folder: Path
    parameters: int
    layers: int
    hidden_size: int
    heads: int
    multimodal: bool = False
    key_value_heads: int = 1


def billions_in_name(name: str) -> float:
    """The size that a Hub name states, as in Qwen2.5-1.5B-Instruct, known before any download. 0 if none."""
    stated = re.search(r"(?<![\w.])(\d+(?:\.\d+)?)B(?![a-z])", name.rpartition("/")[2], re.IGNORECASE)
    return float(stated[1]) if stated and not Path(name).expanduser().is_dir() else 0.0


def fetch_model(name: str, max_seq_len: int, to_train: bool = True) -> Model:
    folder = fetch_folder(name)
    weights = [path for path in folder.glob("*.safetensors") if not path.name.startswith("consolidated")]
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise InputError(f'model "{name}" is an adapter. Name its base model; starting from one is not available yet.')
    if not weights or not (folder / "config.json").exists():
        raise InputError(f'model "{name}": {folder} must hold config.json and weights in .safetensors files.')
    try:
        stored = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        parameters = sum(map(_count_parameters, weights))
    except (ValueError, SafetensorError) as error:
        raise InputError(f'model "{name}": a file in {folder} is damaged: {error}') from None

    if not [path for pattern in ("tokenizer.*", "vocab.*", "tekken.json") for path in folder.glob(pattern)]:
        raise InputError(f'model "{name}": {folder} has no tokenizer. Save it there: tokenizer.save_pretrained(...)')

    text = stored.get("text_config", stored)
    if to_train and any((text.get(key) or 0) > 1 for key in EXPERT_KEYS):
        raise InputError(f'model "{name}" is a mixture of experts. Only dense models are available yet.')
    if to_train and "quantization_config" in stored:
        raise InputError(f'model "{name}" is quantised. Use the unquantised model.')
    if max_seq_len > (limit := text.get("max_position_embeddings") or text.get("n_positions") or math.inf):
        raise InputError(f'max_seq_len = {max_seq_len}, but "{name}" takes {limit} tokens. Set max_seq_len = {limit}.')
    return Model(
        folder,
        parameters,
        layers=text.get("num_hidden_layers", 32),
        hidden_size=text.get("hidden_size", 4096),
        heads=text.get("num_attention_heads", 1),
        key_value_heads=text.get("num_key_value_heads") or 1,
        multimodal="vision_config" in stored,
    )


def fetch_folder(name: str) -> Path:
    if (path := Path(name).expanduser()).is_dir():
        return path.resolve()
    if name.startswith((".", "/", "~")):
        raise InputError(f'model "{name}": there is no such folder.')
    try:
        if not sys.stderr.isatty() or try_to_load_from_cache(name, "config.json"):
            disable_progress_bars()
        return Path(snapshot_download(name, allow_patterns=FILES, ignore_patterns=OTHER_FORMATS))
    except (OSError, ValueError) as error:
        raise InputError(
            f'model "{name}" is no folder, and the Hugging Face Hub did not provide it. Check the name and the '
            f"connection; a gated model needs HF_TOKEN.\n{type(error).__name__}: {error}"
        ) from None


def _count_parameters(path: Path) -> int:
    with safe_open(path, "numpy") as file:
        return sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
