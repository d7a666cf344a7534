"""Writes safetensors files with the permissions of any other file."""

from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    save_file(tensors, path, metadata or {"format": "pt"})
    # safetensors ignores the umask, so the file takes its folder's permissions to read and write.
    path.chmod(path.parent.stat().st_mode & 0o666)
