"""This module reads records from JSON: one object on each line, an array of objects, or columns as pandas writes."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from rl_envs._data.sheets import Record

TRAIN_KEYS = ("train", "data", "rows", "records", "examples", "items")  # an object may hold its rows under one of these
OTHER_SPLIT_KEYS = ("test", "validation")
MAX_FIRST_LINE_CHARACTERS = 2**20
OPENING_CHARACTERS = 200  # this much of the first line shows what kind of file it is


def json_records(path: Path, text: IO[str], split: str) -> Iterator[Record]:
    raw_rows = _rows_of_one_document(path, text, split)
    sources: Iterable[str]
    if raw_rows is not None:
        unit = "row"
        sources = (bytes(row).decode() for row in raw_rows)
    elif split == "train":
        unit = "line"
        text.seek(0)
        sources = text
    else:
        raise ValueError(f'{path} is one table, with no split "{split}". Name the file of that split instead.')

    for number, source in enumerate(sources, 1):
        where = f"{path}, {unit} {number}"
        cells = _parse_object(source, where, unit)
        if number == 1 and path.suffix.lower() == ".json" and _holds_columns(cells):
            yield from _records_of_columns(path, cells)
        elif cells:
            yield Record(where, cells)


def _parse_object(source: str, where: str, unit: str) -> dict[str, Any]:
    if not source.strip():
        return {}
    try:
        value = _parse(source)
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else error
        raise ValueError(f"{where}: {reason}. Each {unit} must be one JSON object.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{where}: each {unit} must be one JSON object, not a list or a value.")
    return value


def _parse(source: str) -> Any:
    parsed = json.loads(source, parse_constant=lambda name: None)  # NaN and Infinity are empty cells
    json.dumps(parsed, ensure_ascii=False).encode()  # this raises for a lone surrogate, which is half a character
    if not isinstance(parsed, dict):
        return parsed

    # A cell that is a decimal number stays as it was written, so that 1.10 does not become 1.1.
    decimal_columns = [column for column, value in parsed.items() if isinstance(value, float)]
    if decimal_columns:
        as_written = json.loads(source, parse_float=lambda number: number.removesuffix(".0"))
        for column in decimal_columns:
            parsed[column] = as_written[column]
    return parsed


def _holds_columns(table: dict[str, Any]) -> bool:
    """Tells whether an object is a whole table, with columns of equal length, and not one row."""
    if not all(_is_column(value) for value in table.values()):
        return False
    lengths = {len(column) for column in table.values()}
    return len(lengths) == 1


def _is_column(value: Any) -> bool:
    if isinstance(value, dict):  # pandas writes {"0": ..., "1": ...}
        return all(key.isdecimal() for key in value)
    return isinstance(value, list) and not any(isinstance(item, dict) for item in value)


def _records_of_columns(path: Path, table: dict[str, Any]) -> Iterator[Record]:
    columns = [column.values() if isinstance(column, dict) else column for column in table.values()]
    for number, values in enumerate(zip(*columns, strict=True), 1):
        yield Record(f"{path}, row {number}", dict(zip(table, values, strict=True)))


def _rows_of_one_document(path: Path, text: IO[str], split: str) -> list[msgspec.Raw] | None:
    """Returns the unparsed rows of a file that is one JSON value.

    It returns None if the file has an object on each line, or if it does not have this split.
    """
    first_line = _first_filled_line(text)
    if not _opens_one_document(first_line):
        return None
    text.seek(0)
    data = text.buffer.read()  # type: ignore[attr-defined]
    keys = TRAIN_KEYS if split == "train" else (split,)
    try:
        document = msgspec.json.decode(data, type=list[msgspec.Raw] | dict[str, msgspec.Raw])
        for key in keys:
            if isinstance(document, dict) and key in document:
                return msgspec.json.decode(document[key], type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        if first_line.rstrip().endswith(("}", "]")):  # the first line may be a value of its own after all
            return None
        raise ValueError(f"{path}: {error}. It must be a JSON array of objects, or have one on each line.") from None

    if split != "train":
        return None
    if isinstance(document, list):
        return document
    return [msgspec.Raw(data)]  # it is one row, or holds columns


def _first_filled_line(text: IO[str]) -> str:
    while True:
        line = text.readline(MAX_FIRST_LINE_CHARACTERS)
        if not line or line.strip():
            return line


def _opens_one_document(first_line: str) -> bool:
    opening = "".join(first_line[:OPENING_CHARACTERS].split())
    wraps_rows = any(f'"{key}":[' in opening for key in (*TRAIN_KEYS, *OTHER_SPLIT_KEYS))
    return opening == "{" or opening.startswith("[") or wraps_rows
