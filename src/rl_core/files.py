"""This module writes files so that a kill or a power cut leaves either the old state or the new one.

Its readers accept what a kill can leave of a file that is appended to: a last line that is torn.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

TAIL_BYTES = 2**16
STEP_NAME = re.compile(r"step_(?P<step>\d+)(\.jsonl|\.safetensors)?")


def partial(path: Path) -> Path:
    """Returns the hidden path under which a file or a folder is written, before `commit` gives it its name."""
    return path.with_name(f".{path.name}.partial")


def commit(path: Path) -> None:
    """Flushes what was written under `partial(path)` to the disk, and then renames it to `path` atomically."""
    written = partial(path)
    for entry in written.rglob("*"):
        flush(entry)
    flush(written)
    written.replace(path)
    flush(path.parent)


def replace_file(path: Path, data: bytes) -> None:
    partial(path).write_bytes(data)
    commit(path)


def remove(path: Path) -> None:
    """Deletes a file or a folder. A folder loses its name first, so that none is ever seen half deleted."""
    if path.is_dir():
        hidden = path.rename(path.with_name(f".{path.name}.deleted.partial"))
        shutil.rmtree(hidden)
    else:
        path.unlink()


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def by_step(folder: Path) -> dict[int, Path]:
    """Returns the folder's entries that are named step_N, oldest first."""
    paths = {}
    for path in folder.glob("step_*"):
        match = STEP_NAME.fullmatch(path.name)
        if match:
            paths[int(match["step"])] = path
    return dict(sorted(paths.items()))


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the rows of a JSON Lines file, which may be missing or end in a torn line."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                yield msgspec.json.decode(line.decode("utf-8-sig"))


def read_object(path: Path) -> dict[str, Any]:
    """Returns the JSON object on a file's first line. It is empty if the file is missing."""
    return next(read_rows(path), {})


def read_last_rows(path: Path) -> list[dict[str, Any]]:
    """Returns the rows that lie within the last 64 KiB of a JSON Lines file."""
    rows = []
    for line in read_end(path).splitlines():
        with suppress(ValueError):  # the first and the last line may be torn
            rows.append(msgspec.json.decode(line, type=dict[str, Any]))
    return rows


def read_end(path: Path, size: int = TAIL_BYTES) -> bytes:
    """Returns the last `size` bytes of a file, or none if it is missing."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        length = file.seek(0, os.SEEK_END)
        file.seek(max(0, length - size))
        return file.read()
    return b""


class Tail:
    """A tail follows a growing file, and returns the complete lines that it gains."""

    def __init__(self, path: Path, from_start: bool = False) -> None:
        self._path = path
        self._offset = 0
        if path.exists() and not from_start:
            self._offset = path.stat().st_size

    def lines(self) -> list[bytes]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            complete, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(complete) + len(newline)
        return complete.splitlines()


def write_private(path: Path, text: str) -> None:
    """Writes a file that only its owner can read, even while it is being written."""
    partial(path).touch(0o600)
    replace_file(path, text.encode())
