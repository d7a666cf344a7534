"""The bundled environments share these helpers for answers in tags, checked arguments and generated examples."""

import random
import unicodedata
from collections.abc import Callable
from typing import Any

import regex
import verifiers as vf
from datasets import Dataset
from pydantic import ConfigDict, validate_call

# This decorates load_environment, whose arguments are typed by users, and checks them against its annotations.
validate_arguments = validate_call(config=ConfigDict(strict=True))


def text_in_tags(tag: str, text: str) -> str:
    """Returns what the last pair of these tags holds, or "" if there is none."""
    before, closed, _ = text.rpartition(f"</{tag}>")
    _, opened, inside = before.rpartition(f"<{tag}>")
    return inside.strip() if opened and closed else ""


def tag_parser(tag: str) -> Any:
    """Returns a verifiers parser that takes the answer from these tags."""
    return vf.Parser(extract_fn=lambda text: text_in_tags(tag, text))


def replies(completion: Any) -> list[str]:
    """Returns the text of each of the model's turns."""
    return [message["content"] or "" for message in completion if message["role"] == "assistant"]


def words_of(text: str) -> list[str]:
    """Returns the words in lower case. Each keeps its combining marks, which in many scripts are its vowels."""
    return regex.findall(r"\w+", unicodedata.normalize("NFC", text.casefold()))


def generate_datasets(
    make_example: Callable[[random.Random], dict[str, Any]], train_size: int = 2000, eval_size: int = 200
) -> dict[str, Any]:
    """Returns an environment's `dataset` and `eval_dataset`. No question is drawn twice, so eval's are unseen."""
    rng = random.Random(0)
    examples_by_question: dict[str, Any] = {}
    while len(examples_by_question) < train_size + eval_size:
        example = make_example(rng)
        examples_by_question.setdefault(example["question"], example)
    rows = list(examples_by_question.values())
    return {"dataset": Dataset.from_list(rows[:train_size]), "eval_dataset": Dataset.from_list(rows[train_size:])}
