"""Reads what one cell holds: text, a chat, or a list."""

import ast
import json
import re
from typing import Any

Message = dict[str, Any]
ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "developer": "system",
    "observation": "tool",
}
WRITTEN_CHAT = re.compile(r"""\s*\[\s*{\s*["'](role|content|from)["']\s*:""")
WRITTEN_LIST = re.compile(r"""\s*\[\s*["'].*["']\s*]\s*""", re.DOTALL)
STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
NUMPY_GAP = re.compile(rf"""({STRING}|}})(\s+(?=[{{'"]))?""")  # NumPy writes no commas between items


def text_of(value: Any) -> str:
    if value is None or value != value:  # NaN is how pandas stores an empty cell
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | float | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str).removesuffix(".0")
    return str(value)


def is_chat(value: Any) -> bool:
    if isinstance(value, str):
        return bool(WRITTEN_CHAT.match(value))
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(each, dict) for each in value))


def written_list(text: str) -> list[Any] | None:
    """Returns the list that a text spells, in JSON or as pandas writes it."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        try:
            value = ast.literal_eval(NUMPY_GAP.sub(lambda found: found[1] + (", " if found[2] else ""), text.strip()))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return None
    return value if isinstance(value, list) else None


def as_list(value: Any) -> Any:
    """A list of texts that is written out becomes that list. Any other value stays as it is."""
    return (isinstance(value, str) and WRITTEN_LIST.fullmatch(value) and written_list(value)) or value


def messages_of(value: Any, role: str) -> list[Message]:
    """A text becomes one message with this role. Raises ValueError."""
    if not is_chat(value):
        if isinstance(value, list):
            raise ValueError('a list must hold messages, each with a "role" and a "content"')
        return [{"role": role, "content": text_of(value)}]
    if isinstance(value, str) and (value := written_list(value)) is None:
        raise ValueError("a cell begins as a list of messages, but is neither whole JSON nor Python")
    return [_message(each) for each in (value if isinstance(value, list) else [value])]


def _message(given: Any) -> Message:
    said = given.get("role") or given.get("from") if isinstance(given, dict) else None
    if not (role := ROLES.get(str(said).strip().lower())):
        raise ValueError('each message needs a "role" of system, user, assistant or tool')
    content = given.get("content", given.get("value"))
    if not (isinstance(content, str | list) or given.get("tool_calls")):
        raise ValueError('each message needs a "content" that is text')
    others = {key: value for key, value in given.items() if key not in ("from", "value") and value is not None}
    return others | {"role": role, "content": content}
