"""Writing so that a kill or a power cut at any moment leaves the old state or the new one, and reading what is left."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec


def partial(path: Path) -> Path:
    """Where a file or a folder is made, before it takes its name."""
    return path.with_name(f".{path.name}.partial")


def reveal(path: Path) -> None:
    """Gives its name to what was made under `partial`, once all of that is on the disk."""
    made = partial(path)
    for each in [*made.rglob("*"), made]:
        flush(each)
    made.replace(path)
    flush(path.parent)


def replace_file(path: Path, data: bytes) -> None:
    partial(path).write_bytes(data)
    reveal(path)


def remove(path: Path) -> None:
    """A folder loses its name first, so that none is ever seen half deleted."""
    if path.is_dir():
        shutil.rmtree(path.rename(path.with_name(f".{path.name}.deleted.partial")))
    else:
        path.unlink()


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def by_step(folder: Path) -> dict[int, Path]:
    """Its entries that are named step_N, oldest first."""
    matches = ((re.fullmatch(r"step_(\d+)(\.jsonl|\.safetensors)?", path.name), path) for path in folder.glob("step_*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Of a JSON Lines file that may be missing, or end in a torn line."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                yield msgspec.json.decode(line.decode("utf-8-sig"))
