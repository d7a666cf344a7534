"""Keeps the files that the user gives the page. Each lies under its own name, in a folder named for its hash."""

import hashlib
import re
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rl_core.errors import InputError
from rl_core.home import make_folder
from rl_envs._data import splits, tables
from rl_envs._data.answers import accepted_answers, is_an_object
from rl_envs._data.columns import PROMPT_NAMES, Columns, column_key
from rl_envs._data.layouts import Reader

MAX_BYTES = 200 * 2**20
SUFFIXES = {"dataset": tables.SUFFIXES, "document": (".txt", ".md")}
MAX_NAME_BYTES = 200
COUNTED_ROWS = 2000  # a preview reads no further, so that it is quick
PREVIEW_ROWS = 8
PREVIEW_CHARACTERS = 300


async def store(kind: str, name: str, chunks: AsyncIterator[bytes]) -> dict[str, Any]:
    """Stores a "dataset" or a "document", and returns its id and the name that it is kept under."""
    suffix = Path(name).suffix.lower()
    allowed_suffixes = SUFFIXES.get(kind, ())
    if suffix not in allowed_suffixes:
        raise InputError(f"{name}: save it as one of {', '.join(allowed_suffixes)}.")
    printable_stem = "".join(char if char.isprintable() and char != "\\" else "_" for char in Path(name).stem)
    stem = printable_stem.encode()[:MAX_NAME_BYTES].decode(errors="ignore").lstrip(". ") or "file"
    file_name = stem + suffix

    digest = hashlib.sha256(stem.encode())
    with TemporaryDirectory(dir=make_folder("uploads")) as scratch:
        received = Path(scratch, file_name)
        with received.open("wb") as file:
            async for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
        if kind == "document":
            with explaining_faults(received), tables.open_text(received) as lines:
                if not any(line.strip() for line in lines):
                    raise InputError(f"{file_name} is empty.")
        folder_name = digest.hexdigest()[:24]
        shutil.move(received, make_folder(f"uploads/{folder_name}") / file_name)
    return {"id": f"{folder_name}/{file_name}", "name": file_name}


def path_of(upload: str) -> Path:
    """Returns the file of an id that `store` gave out. Any other id is refused, so none can name another file."""
    path = make_folder("uploads") / upload
    if not (re.fullmatch(r"[0-9a-f]{24}/[^/]+", upload) and path.is_file()):
        raise InputError(f"{Path(upload).name or 'The file'} is no longer here. Upload it again.")
    return path


@contextmanager
def explaining_faults(path: Path) -> Iterator[None]:
    """Turns a fault in an uploaded file into a message with the file's own name."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(str(error).replace(str(path), path.name)) from None


def column_names(upload: str, encoding: str) -> list[str]:
    """Returns the names in a dataset's first row. A file that cannot be read has none, and its preview says why."""
    with suppress(OSError, ValueError):
        for record in tables.Table(str(path_of(upload)), encoding or None).records(_names_a_prompt):
            return [name for name in record.cells if name.strip()]
    return []


def _names_a_prompt(cells: list[str]) -> bool:
    return any(column_key(cell) in PROMPT_NAMES for cell in cells)


def preview(upload: str, columns: Columns, encoding: str, fraction: float) -> dict[str, Any]:
    """Returns a dataset's first prompts and answers, and how many of the rows that it read `fraction` holds out."""
    path = path_of(upload)
    reader = Reader(tables.Table(str(path), encoding or None), columns)
    row_count = 0
    held_out_count = 0
    first_rows: list[list[str]] = []
    with explaining_faults(path):
        for row in islice(reader.rows(), COUNTED_ROWS):
            row_count += 1
            if splits.is_held_out(splits.row_hash(row.inputs), fraction):
                held_out_count += 1
            if len(first_rows) < PREVIEW_ROWS:
                # The rewards are chosen in a later step, so an object is shown as the reward `json` would read it.
                messages, answers = accepted_answers(row, replace(columns, json_answers=is_an_object(row.answer)))
                prompt = "\n".join(str(message["content"]) for message in messages)
                first_rows.append([prompt[:PREVIEW_CHARACTERS], " | ".join(answers)[:PREVIEW_CHARACTERS]])
    if held_out_count == row_count:  # no row would be left to train on
        held_out_count = 0
    return {
        "count": row_count,
        "has_more": row_count == COUNTED_ROWS,
        "held_out": held_out_count,
        "rows": first_rows,
        "left_out": list(reader.left_out),
    }
