"""Reads a run's rollouts for the page: a step's groups, one group with its tokens, and an example through training."""

from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from rl.launch.variables import working_directory
from rl_core import files
from rl_core.errors import InputError
from rl_core.images.decoding import data_url
from rl_core.images.store import ImageStore, referenced_key
from rl_core.run.folder import RunFolder

PREVIEW_CHARACTERS = 160
Row = dict[str, Any]


def groups(folder: RunFolder, step: int) -> list[Row]:
    """Returns a summary of each group of a step."""
    by_group = _read_groups(_rollouts_file(folder, step))
    return [_summarise_group(step, rollouts) for rollouts in by_group.values()]


def group(folder: RunFolder, step: int, number: int) -> dict[str, Any]:
    """Returns one group's rollouts, with the text of each sampled token in place of the ids, and how many it lacks."""
    config = folder.read_config()
    tokenizer = _local_tokenizer(Path(working_directory(folder)), config.model)
    rollouts = _read_groups(_rollouts_file(folder, step)).get(number, [])
    for rollout in rollouts:
        for turn in rollout["turns"]:
            sampled_ids = turn.pop("sampled_ids")
            turn["tokens"] = _token_texts(sampled_ids, tokenizer) if tokenizer else None
            del turn["prompt_ids"]
    first_round = sum(not rollout.get("extra") for rollout in rollouts)
    return {"rows": rollouts, "missing": max(config.rollouts_per_example - first_round, 0)}


def without_tokens(rollout: Row) -> Row:
    return {key: value for key, value in rollout.items() if key != "turns"}


def image(folder: RunFolder, reference: str) -> str:
    """Returns the data URL of an image that a message of the run refers to."""
    key = referenced_key(reference)
    if not key:
        raise InputError("the run has stored no such image.")
    return data_url(ImageStore(folder.images).read(key))


def history(folder: RunFolder, env: str, example: int) -> list[Row]:
    """Returns a summary of every group that an example has had."""
    # Rows begin with these two fields, so only the files and the rows that hold the example are parsed.
    row_start = msgspec.json.encode({"env": env, "example_id": example}).removesuffix(b"}") + b","
    summaries = []
    for step, path in files.by_step(folder.rollouts).items():
        with suppress(FileNotFoundError):  # a live run may have deleted it
            if row_start in path.read_bytes():
                summaries += [_summarise_group(step, rollouts) for rollouts in _read_groups(path, row_start).values()]
    return summaries


def _rollouts_file(folder: RunFolder, step: int) -> Path:
    return folder.rollouts / f"step_{step}.jsonl"


def _read_groups(path: Path, row_start: bytes = b"") -> dict[int, list[Row]]:
    """Returns by group number the rollouts whose rows begin with `row_start`."""
    by_group = defaultdict(list)
    with suppress(FileNotFoundError, ValueError), path.open("rb") as file:  # its last line may be half written
        for line in file:
            if line.startswith(row_start):
                rollout = msgspec.json.decode(line)
                by_group[rollout["group"]].append(rollout)
    return by_group


def _summarise_group(step: int, rollouts: list[Row]) -> Row:
    best = max(rollouts, key=lambda rollout: rollout["reward"])
    return {
        "env": best["env"],
        "example_id": best["example_id"],
        "group": best["group"],
        "step": step,
        "rewards": [rollout["reward"] for rollout in rollouts],
        "prompt": _preview_of_last(best["prompt"]),
        "best": _preview_of_last(best["completion"]),
    }


def _preview_of_last(messages: list[Row]) -> str:
    content = messages[-1].get("content") if messages else None
    if isinstance(content, list):
        content = " ".join(str(part.get("text") or "[image]") for part in content)
    return str(content or "")[:PREVIEW_CHARACTERS]


def _token_texts(token_ids: list[int], tokenizer: Tokenizer) -> list[str]:
    """A token that is only part of a character has the empty text, and the character's last token has all of it."""
    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer, token_id) or "" for token_id in token_ids]


@lru_cache(maxsize=4)
def _local_tokenizer(cwd: Path, model: str) -> Tokenizer | None:
    """Returns the model's tokenizer if it is on this machine. It downloads nothing."""
    local_file = cwd / Path(model).expanduser() / "tokenizer.json"
    with suppress(ValueError):  # a path is no valid name on the Hub
        if local_file.exists():
            return Tokenizer.from_file(str(local_file))
        cached_file = try_to_load_from_cache(model, "tokenizer.json")
        if isinstance(cached_file, str):
            return Tokenizer.from_file(cached_file)
    return None
