"""Files that the user has given the page. Each is kept under the hash of its bytes, with its name."""

import hashlib
import re
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rl.jobs import home
from rl_core.errors import InputError
from rl_envs._tables import read_rows

MAX_BYTES = 200 * 2**20
SUFFIXES = {"dataset": (".csv", ".tsv", ".jsonl", ".ndjson", ".json"), "document": (".txt", ".md")}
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
        try:
            made.read_text(encoding="utf-8")
        except UnicodeDecodeError:
            raise InputError(f'{name}: this is not UTF-8 text. Save it as UTF-8, or as "CSV UTF-8".') from None
        shutil.move(made, home.made(f"uploads/{(key := digest.hexdigest()[:24])}") / made.name)
    return {"id": f"{key}/{made.name}", "name": made.name}


def path_of(upload: str) -> Path:
    path = home.home() / "uploads" / upload
    if not (re.fullmatch(r"[0-9a-f]{24}/[^/]+", upload) and path.is_file()):
        raise InputError(f"{Path(upload).name or 'The file'} is no longer here. Upload it again.")
    return path


def preview(upload: str, prompt_column: str, answer_column: str) -> dict[str, Any]:
    path = path_of(upload)
    try:
        rows = read_rows(str(path), prompt_column or None, answer_column or None)
    except (OSError, ValueError) as error:
        raise InputError(str(error).replace(str(path), path.name).replace("_column", " column")) from None
    return {
        "count": len(rows),
        "distinct": len({str(row.prompt) for row in rows}),
        "rows": [[str(each)[:PREVIEW_CHARS] for each in (row.prompt, row.answer)] for row in rows[:PREVIEW_ROWS]],
    }
