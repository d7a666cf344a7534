"""Files that the user has given the page. Each is kept under the hash of its bytes, with its name."""

import hashlib
import re
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rl.jobs import home
from rl_core.errors import InputError
from rl_envs._data import splits, tables
from rl_envs._data.answers import accepted_answers
from rl_envs._data.layouts import Columns, Reader

MAX_BYTES = 200 * 2**20
SUFFIXES = {"dataset": tables.SUFFIXES, "document": (".txt", ".md")}
PREVIEW_ROWS, PREVIEW_CHARS = 8, 300


async def store(kind: str, name: str, chunks: AsyncIterator[bytes]) -> dict[str, Any]:
    stem, suffix = re.sub(r"[^\w .-]+", "_", Path(name).stem).strip(". ")[:60] or "file", Path(name).suffix.lower()
    if suffix not in (allowed := SUFFIXES.get(kind, ())):
        raise InputError(f"{name}: save it as one of {', '.join(allowed)}.")
    digest = hashlib.sha256(stem.encode())
    with TemporaryDirectory(dir=home.made("uploads")) as scratch:
        with (made := Path(scratch, stem + suffix)).open("wb") as file:
            async for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
        if kind == "document":
            with explained(made), tables.open_text(made):
                pass
        shutil.move(made, home.made(f"uploads/{(key := digest.hexdigest()[:24])}") / made.name)
    return {"id": f"{key}/{made.name}", "name": made.name}


def path_of(upload: str) -> Path:
    path = home.home() / "uploads" / upload
    if not (re.fullmatch(r"[0-9a-f]{24}/[^/]+", upload) and path.is_file()):
        raise InputError(f"{Path(upload).name or 'The file'} is no longer here. Upload it again.")
    return path


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns a fault in an uploaded file into a message with the file's own name."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(str(error).replace(str(path), path.name)) from None


def preview(upload: str, columns: Columns, encoding: str, fraction: float) -> dict[str, Any]:
    path = path_of(upload)
    reader = Reader(tables.Table(str(path), encoding or None), columns)
    count, held_out, shown = 0, 0, list[list[str]]()
    with explained(path):
        for row in reader.rows():
            count += 1
            held_out += splits.is_held_out(splits.row_hash(row.inputs), fraction)
            if len(shown) < PREVIEW_ROWS:
                messages, answers = accepted_answers(row, bool(columns.answer))
                prompt = "\n".join(str(message["content"]) for message in messages)
                shown.append([prompt[:PREVIEW_CHARS], " | ".join(answers)[:PREVIEW_CHARS]])
    return {"count": count, "held_out": held_out % count, "rows": shown, "left_out": list(reader.left_out)}
