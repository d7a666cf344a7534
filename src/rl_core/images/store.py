"""Stores each image of a run once, under the hash of its file. A stored message names it as "images/KEY".

An environment's worker uses this too, so it imports only the standard library.
"""

import base64
import hashlib
import os
import uuid
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from rl_core.errors import InputError

MAX_BYTES = 20 * 2**20
KEY_DIGITS = 15  # in hexadecimal, so that a key fits in a token id
PREFIX = "images/"
IMAGE_PARTS = ("image_url", "image", "input_image")  # as OpenAI's two APIs and transformers name the type

Message = dict[str, Any]


class BadImage(InputError):
    """An image is missing, damaged or too large."""


class ImageStore:
    """Holds the files of the images that a run's prompts have shown."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._key_of_data_url = lru_cache(maxsize=64)(self._add_data_url)  # each turn repeats its chat's images

    def add(self, data: bytes) -> str:
        """Stores a file's bytes, and returns their key."""
        check_size(len(data))
        key = key_of(data)
        if not (self._folder / key).exists():
            self._folder.mkdir(exist_ok=True)
            unfinished = self._folder / f".{uuid.uuid4().hex}"  # several workers may store the same image
            unfinished.write_bytes(data)
            os.replace(unfinished, self._folder / key)
        return key

    def read(self, key: str) -> bytes:
        try:
            return (self._folder / key).read_bytes()
        except OSError as error:
            raise BadImage(f"the image {self._folder / key} cannot be read: {error.strerror}.") from None

    def with_references(self, messages: list[Message]) -> list[Message]:
        """Stores the messages' images, and returns the messages with a reference in the place of each."""
        return with_image_urls(messages, lambda url: PREFIX + self._add_url(url))

    def _add_url(self, url: str) -> str:
        if url.startswith("data:"):
            return self._key_of_data_url(url)
        if referenced_key(url) and (self._folder / referenced_key(url)).exists():
            return referenced_key(url)
        return self.add(read_url(url))

    def _add_data_url(self, url: str) -> str:
        return self.add(read_url(url))


def key_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:KEY_DIGITS]


def referenced_key(url: str) -> str:
    """Returns the key that a reference names, or "" if the URL is no reference."""
    key = url.removeprefix(PREFIX)
    is_key = len(key) == KEY_DIGITS and set(key) <= set("0123456789abcdef")
    return key if url.startswith(PREFIX) and is_key else ""


def read_url(url: str) -> bytes:
    """Returns the bytes of a data URL, a file URL or a path. Nothing is downloaded."""
    if url.startswith("data:"):
        _, _, encoded = url.partition(";base64,")
        check_size(len(encoded) * 3 // 4 - 2)
        try:
            return base64.b64decode(encoded)
        except ValueError:
            raise BadImage("an image's data URL is not whole base64.") from None
    if url.lower().startswith(("http://", "https://")):
        raise BadImage(f"an image is at {url[:100]}, and Tercet downloads none. Give its file, or a data URL.")
    path = Path(unquote(urlsplit(url).path) if url.startswith("file:") else url).expanduser()
    try:
        if not path.is_file():
            raise BadImage(f'there is no image file "{str(path)[:200]}".')
        check_size(path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise BadImage(f'the image "{str(path)[:200]}" cannot be read: {error.strerror}.') from None


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PARTS


def url_of(part: dict[str, Any]) -> str:
    source = part.get("image_url") or part.get("image") or part.get("url") or part.get("path")
    url = source.get("url") if isinstance(source, dict) else source
    if not isinstance(url, str):
        raise BadImage('an image in a message must be {"type": "image_url", "image_url": {"url": URL}}.')
    return url


def image_urls(messages: list[Message]) -> list[str]:
    """Lists the URL of each image of the messages, in order."""
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    return [url_of(part) for content in contents for part in content if is_image_part(part)]


def with_image_urls(messages: list[Message], change: Callable[[str], str]) -> list[Message]:
    """Returns the messages with each image's URL changed. Those without an image are not copied."""
    changed = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, list) and any(map(is_image_part, content)):
            parts = [image_part(change(url_of(part))) if is_image_part(part) else part for part in content]
            message = message | {"content": parts}
        changed.append(message)
    return changed


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise BadImage(f"an image has {size / 2**20:.0f} MiB, and the limit is {MAX_BYTES // 2**20}. Make it smaller.")
