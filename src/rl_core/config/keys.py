"""These functions walk the schema by the path of a key, for flags, error messages and help."""

from collections.abc import Iterator, Sequence
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from rl_core.config.schema import Config

Key = Sequence[str | int]  # a path such as ("env", 0, "id")


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def flatten(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the values of a nested table by their dotted keys, such as "env.0.id"."""
    flat: dict[str, Any] = {}
    for name, value in table.items():
        is_list_of_tables = isinstance(value, list) and value and isinstance(value[0], dict)
        if is_list_of_tables:
            value = dict(enumerate(value))
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def section_of(annotation: Any) -> type[BaseModel] | None:
    """Returns the section in `Section`, `Section | None` or `list[Section]`, and None for a plain value."""
    for candidate in (annotation, *get_args(annotation)):
        if isinstance(candidate, type) and issubclass(candidate, BaseModel):
            return candidate
    return None


def fields_under(key: Key) -> dict[str, FieldInfo]:
    """Returns the fields of the table at `key`. There are none if `key` names no section."""
    fields = Config.model_fields
    for part in map(str, key):
        if part.isdecimal():  # every entry of a list has the same fields
            continue
        if part not in fields:
            return {}
        section = section_of(fields[part].annotation)
        if section is None:
            return {}
        fields = section.model_fields
    return fields


def all_fields(key: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], FieldInfo]]:
    """Yields every key that holds a value, in the schema's order. "0" stands for any entry of a list of tables."""
    for name, field in fields_under(key).items():
        if not section_of(field.annotation):
            yield (*key, name), field
        elif get_origin(field.annotation) is list:
            yield from all_fields((*key, name, "0"))
        else:
            yield from all_fields((*key, name))


def takes_text(key: Key) -> bool:
    """Tells whether the value is a string even when it looks like a number, as in `--name 2024`."""
    field = fields_under(key[:-1]).get(str(key[-1]))
    if field is None or get_origin(field.annotation) is dict:
        return False
    return _allows_string(field.annotation)


def _allows_string(annotation: Any) -> bool:
    if annotation is str:
        return True
    if get_origin(annotation) is list:
        return False
    return any(_allows_string(inner) for inner in get_args(annotation))
