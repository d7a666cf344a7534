"""Decides which rows of one file are held out."""

import hashlib
import json
import random
import unicodedata
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

# A run's folder says which rule it has. "drawn" is that of run folder format 1: a seeded sample of the file's prompts.
# Such a run, and whatever is made from its weights, must keep it, or trained rows would pass for held-out ones.
BY_ROW, DRAWN = "by-row", "drawn"
RULE: ContextVar[str] = ContextVar("split_rule", default=BY_ROW)


def row_hash(inputs: Iterable[str]) -> int:
    """It depends on the texts alone: not on their order, case or spacing, nor on any other row."""
    texts = sorted(" ".join(unicodedata.normalize("NFC", text).casefold().split()) for text in inputs)
    return int.from_bytes(hashlib.blake2b(json.dumps(texts).encode(), digest_size=8).digest())


def is_held_out(hash_of_row: Any, fraction: float) -> Any:
    """Takes one hash, or an array of them."""
    return hash_of_row < fraction * 2**64


def draw(keys: list[str], fraction: float) -> list[bool]:
    """Says for each row whether the rule DRAWN holds it out."""
    distinct = sorted(set(keys))
    held = set(random.Random(0).sample(distinct, int(len(distinct) * fraction)))
    return [key in held for key in keys]
