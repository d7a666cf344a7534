"""This module reads the images of a table's row: from a column of their own, or from the parts of its messages.

A cell may hold a path, which is relative to the table, a data URL, or an image as `datasets` stores it.
"""

import base64
import hashlib
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from unicodedata import normalize
from urllib.parse import quote, unquote, urlsplit

from rl_envs._data.cells import Message, as_list, text_of
from rl_envs._data.columns import Cells, Columns

IMAGE_NAMES = ("image", "images", "image_path", "image_url", "img", "picture", "photo")
FILE_NAMES = ("file_name", "filename", "file", "path")  # such a column holds images if its cell names one
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp")
PLACE_IN_TEXT = "<image>"  # as in LLaVA's data
NO_IMAGE = "a message keeps a place for an image, and the row has none"
MAX_READ_BYTES = 2**28

# Whoever loads the environment sets this if the model sees images. It raises ValueError for a file that will not do.
CHECK: ContextVar[Callable[[bytes], None] | None] = ContextVar("check_image", default=None)


def take_images(cells: Cells, columns: Columns) -> list[Any] | None:
    """Returns what the row's column of images holds, or None if there is no such column.

    A model that sees none leaves out a column that nobody named.
    """
    setting = columns.setting("image_column")
    if columns.image:
        value = cells.take_named(columns.image, setting)
    elif CHECK.get():
        of_files = [
            cell.name for cell in cells.matches(FILE_NAMES) if str(cell.value).strip().lower().endswith(SUFFIXES)
        ]
        name, _, value = cells.take([IMAGE_NAMES, of_files], f"Set {setting}")
        if not name:
            return None
    else:
        return None
    value = as_list(value)
    sources = value if isinstance(value, list) else [value]
    return [source for source in sources if isinstance(source, dict | bytes) or text_of(source).strip()]


def with_images(messages: list[Message], sources: list[Any] | None, folder: Path) -> list[Message]:
    """Returns the messages with every image as a URL.

    The column's images go where the messages keep a place for them, and otherwise before the user's last words.
    """
    if sources:
        messages = _with_places(messages, len(sources))
    elif sources is not None and any(PLACE_IN_TEXT in text_in(message["content"]) for message in messages):
        raise ValueError(NO_IMAGE)
    upcoming = iter(sources or [])
    placed = []
    for message in messages:
        if isinstance(message["content"], list):
            parts = []
            for part in message["content"]:
                if _is_image(part):
                    url = _url(_source_of(part) or next(upcoming, None), folder)
                    part = {"type": "image_url", "image_url": {"url": url}}
                parts.append(part)
            message = message | {"content": parts}
        placed.append(message)
    return placed


def urls_in(messages: list[Message]) -> list[str]:
    contents = [message["content"] for message in messages if isinstance(message["content"], list)]
    return [part["image_url"]["url"] for content in contents for part in content if _is_image(part)]


def hash_of(url: str) -> str:
    """Returns the SHA-256 of the file behind a URL that `with_images` has made."""
    if url.startswith("file:"):
        return urlsplit(url).fragment
    return hashlib.sha256(base64.b64decode(url.partition(",")[2])).hexdigest()


def text_in(content: Any) -> str:
    """Returns a message's content without its images."""
    if not isinstance(content, list):
        return text_of(content)
    if not any(map(_is_image, content)):
        return text_of(content)
    return "".join(text_of(part.get("text")) for part in content if isinstance(part, dict))


def _with_places(messages: list[Message], count: int) -> list[Message]:
    messages = [_with_places_as_parts(message) if message["role"] == "user" else message for message in messages]
    contents = [message["content"] for message in messages if isinstance(message["content"], list)]
    places = sum(_is_image(part) and not _source_of(part) for content in contents for part in content)
    if places == count:
        return messages
    if places:
        raise ValueError(f"the prompt has places for {places} images, and the row has {count}")
    users = [message for message in messages if message["role"] == "user"]
    if not users:
        raise ValueError("the row has an image, and no message of the user to hold it")
    users[-1]["content"][:0] = [{"type": "image"}] * count
    return messages


def _with_places_as_parts(message: Message) -> Message:
    if isinstance(message["content"], list):
        return message | {"content": list(message["content"])}
    parts: list[dict[str, str]] = []
    for number, text in enumerate(message["content"].split(PLACE_IN_TEXT)):
        if number:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return message | {"content": parts}


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url", "input_image")


def _source_of(part: dict[str, Any]) -> Any:
    source = part.get("image_url") or part.get("image") or part.get("url") or part.get("path")
    return source["url"] if isinstance(source, dict) and "url" in source else source


def _url(source: Any, folder: Path) -> str:
    """A file's URL ends in its hash, so that an example changes when its picture does."""
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("path")
    if not source:
        raise ValueError(NO_IMAGE)
    if isinstance(source, str) and source.lstrip().startswith("data:"):
        try:
            source = base64.b64decode(source.partition(",")[2])
        except ValueError:
            raise ValueError("an image's data URL is not whole base64") from None
    if isinstance(source, bytes):
        _check(source)
        return f"data:image/*;base64,{base64.b64encode(source).decode()}"

    name = text_of(source).strip()
    if name.lower().startswith(("http://", "https://")):
        raise ValueError(f"its image is at {name[:100]}, and Tercet downloads none. Give the path of a file")
    path = _find_file(unquote(urlsplit(name).path) if name.startswith("file:") else name, folder)
    with path.open("rb") as file:
        data = file.read(MAX_READ_BYTES)
    try:
        _check(data)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return f"file:{quote(str(path))}#{hashlib.sha256(data).hexdigest()}"


def _find_file(name: str, folder: Path) -> Path:
    path = Path(name.replace("\\", "/")).expanduser()  # a table may have been written on Windows
    try:
        # macOS writes an accent apart from its letter.
        for spelling in (path, normalize("NFC", str(path)), normalize("NFD", str(path))):
            if (folder / spelling).is_file():
                return folder / spelling
    except OSError:  # as for a text that is too long to be a name
        pass
    raise ValueError(f'there is no image file "{str(folder / path)[:200]}". A path is relative to the table\'s folder')


def _check(data: bytes) -> None:
    if check := CHECK.get():
        check(data)
