"""This module decides which rows of one file are held out."""

import hashlib
import json
import random
import unicodedata
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

# A run's folder says which of these two rules it has.
# By this one, a row's own hash decides, so no row changes sides when others are added or removed.
BY_ROW = "by-row"
# This is the rule of run folder format 1: a seeded sample of the file's prompts. Such a run, and whatever is made from
# its weights, must keep it, or trained rows would pass for held-out ones.
DRAWN = "drawn"
RULE: ContextVar[str] = ContextVar("split_rule", default=BY_ROW)


def row_hash(inputs: Iterable[str]) -> int:
    """Returns a 64-bit hash of a row's texts. It depends on no other row, nor on their order, case or spacing."""
    texts = sorted(_normalize(text) for text in inputs)
    digest = hashlib.blake2b(json.dumps(texts).encode(), digest_size=8).digest()
    return int.from_bytes(digest)


def is_held_out(hash_of_row: Any, fraction: float) -> Any:
    """Tells whether the rule BY_ROW holds a row out. It takes one hash, or an array of them."""
    return hash_of_row < fraction * 2**64


def draw(keys: list[str], fraction: float) -> list[bool]:
    """Says for each row whether the rule DRAWN holds it out."""
    distinct = sorted(set(keys))
    held_out = set(random.Random(0).sample(distinct, int(len(distinct) * fraction)))
    return [key in held_out for key in keys]


def _normalize(text: str) -> str:
    words = unicodedata.normalize("NFC", text).casefold().split()
    return " ".join(words)
