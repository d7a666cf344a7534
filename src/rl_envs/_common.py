"""What the bundled environments share: answers in tags, checked arguments, and generated examples."""

import random
import unicodedata
from collections.abc import Callable
from typing import Any

import regex
import verifiers as vf
from datasets import Dataset
from pydantic import ConfigDict, validate_call

checked = validate_call(config=ConfigDict(strict=True))  # for load_environment, whose arguments are typed by users


def between(tag: str, text: str) -> str:
    """What the last pair of these tags holds. Empty if there is none."""
    before, closed, _ = text.rpartition(f"</{tag}>")
    _, opened, inside = before.rpartition(f"<{tag}>")
    return inside.strip() if opened and closed else ""


def tag_parser(tag: str) -> Any:
    return vf.Parser(extract_fn=lambda text: between(tag, text))


def replies(completion: Any) -> list[str]:
    return [message["content"] or "" for message in completion if message["role"] == "assistant"]


def words_of(text: str) -> list[str]:
    """A word keeps its combining marks, which in many scripts are its vowels."""
    return regex.findall(r"\w+", unicodedata.normalize("NFC", text.casefold()))


def generated(
    make: Callable[[random.Random], dict[str, Any]], train: int = 2000, held_out: int = 200
) -> dict[str, Any]:
    """An environment's two datasets. No question is drawn twice, so the eval examples are unseen."""
    rng, examples = random.Random(0), dict[str, Any]()
    while len(examples) < train + held_out:
        example = make(rng)
        examples.setdefault(example["question"], example)
    rows = list(examples.values())
    return {"dataset": Dataset.from_list(rows[:train]), "eval_dataset": Dataset.from_list(rows[train:])}
