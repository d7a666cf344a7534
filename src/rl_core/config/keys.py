"""Walks the schema by key path, for flags, error messages and help."""

from collections.abc import Iterator, Sequence
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from rl_core.config.schema import Config

Key = Sequence[str | int]


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def flatten(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = dict(enumerate(value))
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def section_of(annotation: Any) -> type[BaseModel] | None:
    """The section in `Section`, `Section | None` or `list[Section]`."""
    options = (annotation, *get_args(annotation))
    return next((kind for kind in options if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def fields_under(key: Key) -> dict[str, FieldInfo]:
    """The keys that the table at `key` takes. Empty if it is no section."""
    fields = Config.model_fields
    for part in key:
        if str(part).isdecimal():
            continue
        section = section_of(fields[str(part)].annotation) if part in fields else None
        fields = section.model_fields if section else {}
    return fields


def all_fields(key: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], FieldInfo]]:
    """Every key that holds a value, in the schema's order. "0" stands for any entry of a list of tables."""
    for name, field in fields_under(key).items():
        if not section_of(field.annotation):
            yield (*key, name), field
        else:
            yield from all_fields((*key, name, "0") if get_origin(field.annotation) is list else (*key, name))


def takes_text(key: Key) -> bool:
    """Whether the value is a string even when it looks like a number, as in `--name 2024`."""

    def is_text(annotation: Any) -> bool:
        return annotation is str or (get_origin(annotation) is not list and any(map(is_text, get_args(annotation))))

    field = fields_under(key[:-1]).get(str(key[-1]))
    return field is not None and get_origin(field.annotation) is not dict and is_text(field.annotation)
