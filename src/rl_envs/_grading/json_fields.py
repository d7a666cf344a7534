"""This module finds the JSON object in a reply, and compares its fields with the right ones, for the `json` reward."""

import json
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NoReturn

from rl_envs._grading.texts import normalize

MAX_DEPTH = 32

JsonObject = dict[str, Any]
JsonField = tuple[tuple[str, ...], Hashable]  # the keys that lead to a value, and the form in which it is compared


def parse_object(text: str) -> JsonObject:
    """Returns the object that the whole text spells. Raises ValueError, with the reason."""
    value, rest = _parse_start(text.strip())
    if rest:
        raise ValueError("more text follows the object")
    return value


def find_object(reply: str, cut_off: bool) -> JsonObject | None:
    """Returns the reply's one object, which may have a code fence or other text around it, or else None.

    It starts at the first brace. Trying later ones would take a part of a broken object for the whole.
    """
    before, brace, after = reply.partition("{")
    try:
        value, rest = _parse_start(brace + after)
    except ValueError:
        return None
    is_in_a_list = before.rstrip().endswith("[")
    has_another = "{" in rest
    was_closed_early = rest.lstrip(", \n").startswith(("}", '"'))  # {"a": 1}, "b": 2}
    rambles_to_the_limit = cut_off and bool(rest.strip("` \n"))
    if is_in_a_list or has_another or was_closed_early or rambles_to_the_limit:
        return None
    return value


def field_f1(given: JsonObject, right: JsonObject) -> float:
    """Returns the F1 score of the fields: 2 * shared / (given + right). Two objects without fields score 1."""
    given_fields = Counter(_fields(given))
    right_fields = Counter(_fields(right))
    total = given_fields.total() + right_fields.total()
    if not total:
        return 1.0
    shared = (given_fields & right_fields).total()
    return 2 * shared / total


def without_nulls(value: Any) -> Any:
    """Drops each key whose value is null. Parquet gives every row the keys of all rows, mostly as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def _fields(value: Any, path: tuple[str, ...] = ()) -> Iterator[JsonField]:
    """Yields a field for each plain value, and for each item of a list. What is null or empty has none."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _fields(inner, (*path, key))
    elif isinstance(value, list):
        for item in value:
            # An item counts as a whole. Otherwise two objects in a list could swap their values and stay right.
            item_fields = Counter(_fields(item))
            if item_fields:
                yield path, frozenset(item_fields.items())
    elif value is not None:
        text = normalize(str(value))
        if text:
            yield path, text


def _parse_start(text: str) -> tuple[JsonObject, str]:
    """Returns the object with which the text starts, and the rest of the text. Raises ValueError."""
    if not text.startswith("{"):
        raise ValueError('it does not start with "{"')
    too_deep = ValueError(f"it is nested more than {MAX_DEPTH} deep")
    decoder = json.JSONDecoder(object_pairs_hook=_object_without_repeats, parse_constant=_refuse_constant)
    try:
        value, end = decoder.raw_decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg.removesuffix(' at')} at character {error.pos + 1}") from None
    except RecursionError:
        raise too_deep from None
    if _is_deeper_than(value, MAX_DEPTH):
        raise too_deep
    return value, text[end:]


def _object_without_repeats(pairs: list[tuple[str, Any]]) -> JsonObject:
    value: JsonObject = {}
    for key, inner in pairs:
        if key in value:
            raise ValueError(f'it has the key "{key[:40]}" twice')
        value[key] = inner
    return value


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def _is_deeper_than(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper_than(child, depth - 1) for child in children)
