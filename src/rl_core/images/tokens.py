"""Says how an image stands among a prompt's token ids.

A model gives all images of one size the same ids, so a prefix tree or a cache would take one image for another.
So here an image's first token is a negative number that spells its key, and each of its other tokens is -1.
Whatever compares ids then tells images apart. Only a model's forward pass and a server's request get the real ids.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rl_core.images.store import KEY_DIGITS

CONTINUATION = -1


class ImageSpan(NamedTuple):
    key: str
    start: int
    end: int


class ServerPrompt(NamedTuple):
    """A prompt with images, as a server takes it."""

    ids: list[int]  # with one placeholder for each image, which the server expands
    data_urls: list[tuple[str, str]]  # each image's key and data


def image_ids(key: str, length: int) -> list[int]:
    return [-2 - int(key, 16), *[CONTINUATION] * (length - 1)]


def has_images(ids: Sequence[int]) -> bool:
    return min(ids, default=0) < 0


def image_spans(ids: Sequence[int]) -> list[ImageSpan]:
    spans: list[ImageSpan] = []
    for start, token in enumerate(ids):
        if token < CONTINUATION:
            end = start + 1
            while end < len(ids) and ids[end] == CONTINUATION:
                end += 1
            spans.append(ImageSpan(f"{-2 - token:0{KEY_DIGITS}x}", start, end))
    return spans


def expand_placeholders(ids: Sequence[int], placeholder: int, images: Sequence[tuple[str, int]]) -> list[int]:
    """Replaces the first placeholders by these images, each of which is given by its key and its length."""
    upcoming = list(reversed(images))
    expanded = []
    for token in ids:
        if token == placeholder and upcoming:
            expanded += image_ids(*upcoming.pop())
        else:
            expanded.append(token)
    return expanded


def with_placeholders(ids: Sequence[int], placeholder: int) -> list[int]:
    """Returns the ids with one placeholder for each image."""
    return [placeholder if token < 0 else token for token in ids if token != CONTINUATION]
