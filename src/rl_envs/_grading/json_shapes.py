"""This module finds the shape that a table's JSON answers have in common, and describes it to the model.

A shape is itself a JSON value. It has every key of any answer, one item in each list, and "..." for each plain value.
"""

import json
from collections.abc import Iterator
from typing import Any

from rl_envs._grading.json_fields import JsonObject
from rl_envs._grading.labels import list_labels

PLACEHOLDER = "..."
MAX_KEYS = 50  # more would crowd the prompt, and are likely to be data, such as names


def merge(shape: Any, value: Any) -> Any:
    """Returns the shape, widened so that it also describes the value."""
    if isinstance(value, dict):
        fields = dict(shape) if isinstance(shape, dict) else {}
        for key, inner in value.items():
            fields[key] = merge(fields.get(key, PLACEHOLDER), inner)
        return fields
    if isinstance(value, list):
        item_shape = shape[0] if isinstance(shape, list) else PLACEHOLDER
        for item in value:
            item_shape = merge(item_shape, item)
        return [item_shape]
    return shape


def keys_of(value: Any) -> Iterator[str]:
    """Yields the keys of a value or a shape, at every depth."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield key
            yield from keys_of(inner)
    elif isinstance(value, list):
        for item in value:
            yield from keys_of(item)


def is_too_large(shape: JsonObject) -> bool:
    return len(list(keys_of(shape))) > MAX_KEYS


def describe(shape: JsonObject) -> str:
    """Returns the sentence that asks for an object of this shape."""
    is_flat = all(inner == PLACEHOLDER for inner in shape.values())
    if is_flat:
        return f"Answer with a JSON object, with those of these keys that apply: {list_labels(shape)}."
    return f"Answer with a JSON object of this shape, with the keys that apply: {json.dumps(shape, ensure_ascii=False)}"
