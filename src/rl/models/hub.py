"""Finds the folder of a model or an adapter, on this machine or on the Hugging Face Hub."""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import disable_progress_bars

from rl_core.errors import InputError
from rl_core.run.checkpoints import ADAPTER_CONFIG, tensor_files

MODEL_CONFIG = "config.json"
MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]
OTHER_FORMATS = ["*/*", "consolidated*"]  # many repositories hold the same weights once more, for other tools


def fetch_folder(name: str, with_weights: bool = True, with_code: bool = False) -> Path:
    """Returns the folder that `name` stands for, and downloads its files if it is a name on the Hub."""
    if not with_weights:
        return fetch_files(name, [])
    return fetch_files(name, [*MODEL_FILES, "*.py"] if with_code else MODEL_FILES)


def fetch_files(name: str, patterns: list[str]) -> Path:
    """Is like `fetch_folder`, and downloads only the config and the files that match."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve()
    if name.startswith((".", "/", "~")):
        raise InputError(f'model "{name}": there is no such folder.')
    try:
        return _download(name, patterns)
    except (OSError, ValueError, EntryNotFoundError) as error:
        raise InputError(
            f'model "{name}" is no folder, and the Hugging Face Hub did not provide it. Check the name and the '
            f"connection; a gated model needs HF_TOKEN.\n{type(error).__name__}: {error}"
        ) from None


def _download(name: str, patterns: list[str]) -> Path:
    if not sys.stderr.isatty() or try_to_load_from_cache(name, MODEL_CONFIG):
        disable_progress_bars()
    try:
        folder = Path(hf_hub_download(name, MODEL_CONFIG)).parent
    except EntryNotFoundError:
        folder = Path(hf_hub_download(name, ADAPTER_CONFIG)).parent
    if patterns:
        commit = folder.name  # so that the weights belong to the config
        snapshot_download(name, revision=commit, allow_patterns=patterns, ignore_patterns=OTHER_FORMATS)
    return folder


def local_folder(name: str) -> Path | None:
    """Returns the folder of a model if its weights are on this machine already. It downloads nothing."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        try:
            cached_config = try_to_load_from_cache(name, MODEL_CONFIG)
        except ValueError:  # it is no valid name on the Hub
            return None
        if not isinstance(cached_config, str):
            return None
        folder = Path(cached_config).parent
    return folder if tensor_files(folder) else None


def holds_adapter(folder: Path) -> bool:
    """Tells whether the folder holds an adapter, and not a full model."""
    return (folder / ADAPTER_CONFIG).exists() and not (folder / MODEL_CONFIG).exists()
