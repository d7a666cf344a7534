"""This module reads what one cell of a table holds: a text, a chat, or a list."""

import ast
import json
import re
from typing import Any

Message = dict[str, Any]

ROLES = {
    "system": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    # ShareGPT and OpenAI also use these names.
    "human": "user",
    "gpt": "assistant",
    "observation": "tool",
    "developer": "system",
}

# A CSV file can hold a list only by writing it out as text, in JSON or in Python.
WRITTEN_CHAT = re.compile(r"""\s* \[ \s* { \s* ["'] (role|content|from) ["'] \s* :""", re.VERBOSE)  # [{"role":
WRITTEN_LIST = re.compile(r"""\s* \[ \s* ["'] .* ["'] \s* ] \s*""", re.VERBOSE | re.DOTALL)  # ["a", "b"]
WRITTEN_PYTHON_DICT = re.compile(r"{\s*'")
LIST_ITEM_END = re.compile(
    r"""
    (?P<item>
        ' (?:[^'\\]|\\.)* '             # a whole string, so that nothing within it is matched
        | " (?:[^"\\]|\\.)* "
        | }                             # or the end of a dict
    )
    (?P<gap> \s+ (?=[{'"]) )?           # only space stands before the next item
    """,
    re.VERBOSE,
)


def text_of(value: Any) -> str:
    """Returns a cell's value as text. An empty cell gives "", and 12.0 gives "12"."""
    if value is None or value != value:  # only NaN differs from itself, and it is how pandas stores an empty cell
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | float | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str).removesuffix(".0")
    return str(value)


def is_chat(value: Any) -> bool:
    """Tells whether a cell holds a message or a list of them, which may be written out as text."""
    if isinstance(value, str):
        return bool(WRITTEN_CHAT.match(value))
    if isinstance(value, list):
        return any(isinstance(item, dict) for item in value)
    return isinstance(value, dict)


def as_list(value: Any) -> Any:
    """Turns a list of texts that is written out into that list. Any other value stays as it is."""
    if isinstance(value, str) and WRITTEN_LIST.fullmatch(value):
        return _parse_list(value) or value
    return value


def json_text(value: Any) -> str:
    """Returns a cell's object as JSON. pandas writes one to a CSV file in Python. Any other cell gives its text."""
    text = text_of(value).strip()
    if not WRITTEN_PYTHON_DICT.match(text):
        return text
    try:
        return json.dumps(ast.literal_eval(text), ensure_ascii=False)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text


def messages_of(value: Any, role: str) -> list[Message]:
    """Returns a cell's chat. A plain text becomes one message with this role. Raises ValueError."""
    if not is_chat(value):
        if isinstance(value, list):
            raise ValueError('a list must hold messages, each with a "role" and a "content"')
        return [{"role": role, "content": text_of(value)}]
    if isinstance(value, str):
        value = _parse_list(value)
        if value is None:
            raise ValueError("a cell begins as a list of messages, but is neither whole JSON nor Python")
    if not isinstance(value, list):
        value = [value]
    return [_read_message(item) for item in value]


def _parse_list(text: str) -> list[Any] | None:
    """Returns the list that a text spells, in JSON or as pandas writes it, or None if it spells none."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        try:
            value = ast.literal_eval(LIST_ITEM_END.sub(_add_missing_comma, text.strip()))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return None
    return value if isinstance(value, list) else None


def _add_missing_comma(match: re.Match[str]) -> str:
    """Mends the way in which NumPy writes an array, which has no commas between its items."""
    return f"{match['item']}, " if match["gap"] else match["item"]


def _read_message(item: Any) -> Message:
    """Reads a message in OpenAI's format (role, content) or in ShareGPT's (from, value)."""
    role = None
    if isinstance(item, dict):
        role_name = item.get("role") or item.get("from")
        role = ROLES.get(str(role_name).strip().lower())
    if not role:
        raise ValueError('each message needs a "role" of system, user, assistant or tool')
    content = item.get("content", item.get("value"))
    if not isinstance(content, str | list) and not item.get("tool_calls"):
        raise ValueError('each message needs a "content" that is text')
    other_fields = {key: value for key, value in item.items() if key not in ("from", "value") and value is not None}
    return other_fields | {"role": role, "content": content}
