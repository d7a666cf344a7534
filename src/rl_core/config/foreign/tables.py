"""These functions take keys out of another tool's table, and put them into ours."""

from fnmatch import fnmatchcase
from typing import Any

from rl_core.errors import InputError

TomlTable = dict[str, Any]


def pop(table: TomlTable, key: str) -> Any:
    """Removes a dotted key and returns its value, or None. A section that this leaves empty is removed too."""
    section, _, rest = key.partition(".")
    if not rest:
        return table.pop(key, None)
    inner = table.get(section)
    value = pop(inner, rest) if isinstance(inner, dict) else None
    if value is not None and not inner:
        del table[section]
    return value


def peek(table: TomlTable, key: str) -> Any:
    """Returns the value of a dotted key, or None."""
    value: Any = table
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def put(table: TomlTable, key: str, value: Any, foreign_key: str) -> None:
    """Sets a dotted key to the value of `foreign_key`, if that has one. It is an error if the two keys disagree."""
    if value is None:
        return
    *sections, name = key.split(".")
    for section in sections:
        table = table.setdefault(section, {})
        if not isinstance(table, dict):
            return  # validation will refuse it
    existing = table.setdefault(name, value)
    if existing != value:
        raise InputError(f'"{foreign_key}" means "{key}", but one is {value} and the other {existing}. Keep one.')


def move(theirs: TomlTable, ours: TomlTable, our_key_by_theirs: dict[str, str]) -> None:
    for their_key, our_key in our_key_by_theirs.items():
        put(ours, our_key, pop(theirs, their_key), their_key)


def move_negated(theirs: TomlTable, ours: TomlTable, their_key: str, our_key: str) -> None:
    """Moves a switch that means the opposite of ours. A value of another type is left for validation to refuse."""
    value = pop(theirs, their_key)
    put(ours, our_key, not value if isinstance(value, bool) else value, their_key)


def remaining_keys(table: TomlTable, prefix: str = "") -> list[str]:
    """Returns the dotted key of each value and of each empty table."""
    keys = []
    for name, value in table.items():
        if isinstance(value, dict) and value:
            keys += remaining_keys(value, f"{prefix}{name}.")
        else:
            keys.append(prefix + name)
    return keys


def is_under(key: str, patterns: tuple[str, ...]) -> bool:
    """Tells whether the key matches a pattern, in which * is any text, or lies in a table that does."""
    return any(fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*") for pattern in patterns)


def lacking(key: str, hint: str = "Remove it.") -> InputError:
    return InputError(f'"{key}" would change training, and Tercet does not have it. {hint}')
