"""A run's rollouts for the page: a step's groups, one group with its tokens, and an example through training."""

from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from rl.jobs.status import job_of
from rl_core import files
from rl_core.run.folder import RunFolder

PREVIEW = 160
Row = dict[str, Any]


def groups(folder: RunFolder, step: int) -> list[Row]:
    return [_summary(step, rows) for rows in _by_group(_path(folder, step)).values()]


def group(folder: RunFolder, step: int, number: int) -> list[Row]:
    tokenizer = _tokenizer(Path(job_of(folder).get("cwd", "")), folder.read_config().model)
    rows = _by_group(_path(folder, step)).get(number, [])
    for turn in (turn for row in rows for turn in row["turns"]):
        ids, stream = turn.pop("sampled_ids"), DecodeStream(skip_special_tokens=False)
        del turn["prompt_ids"]
        turn["tokens"] = [stream.step(tokenizer, each) or "" if tokenizer else f"[{each}]" for each in ids]
    return rows


def history(folder: RunFolder, env: str, example: int) -> list[Row]:
    """Rows begin with these two fields, so only the files that hold the example are parsed."""
    start, found = msgspec.json.encode({"env": env, "example_id": example})[:-1] + b",", []
    for step, path in files.by_step(folder.rollouts).items():
        with suppress(FileNotFoundError):
            if start in path.read_bytes():
                own = _by_group(path, start).values()
                found += [_summary(step, rows) for rows in own]
    return found


def _path(folder: RunFolder, step: int) -> Path:
    return folder.rollouts / f"step_{step}.jsonl"


def _by_group(path: Path, start: bytes = b"") -> dict[int, list[Row]]:
    found = defaultdict(list)
    with suppress(FileNotFoundError, ValueError), path.open("rb") as file:  # its last line may be on its way
        for row in (msgspec.json.decode(line) for line in file if line.startswith(start)):
            found[row["group"]].append(row)
    return found


def _summary(step: int, rows: list[Row]) -> Row:
    def ending(messages: list[Row]) -> str:
        return str(messages[-1].get("content") or "")[:PREVIEW] if messages else ""

    best = max(rows, key=lambda row: row["reward"])
    return {key: best[key] for key in ("env", "example_id", "group")} | {
        "step": step,
        "rewards": [row["reward"] for row in rows],
        "prompt": ending(best["prompt"]),
        "best": ending(best["completion"]),
    }


@lru_cache(maxsize=4)
def _tokenizer(cwd: Path, model: str) -> Tokenizer | None:
    """From this machine alone."""
    file: Any = cwd / Path(model).expanduser() / "tokenizer.json"
    with suppress(ValueError):
        file = file if file.exists() else try_to_load_from_cache(model, "tokenizer.json")
        return Tokenizer.from_file(str(file)) if isinstance(file, str | Path) else None
    return None
