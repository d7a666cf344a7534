"""Reads records from JSON: one object on each line, an array of objects, or columns as pandas writes them."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import msgspec

from rl_envs._data.sheets import Record

WRAPPERS = ("train", "data", "rows", "records", "examples", "items")  # keys under which an object holds its rows


def json_records(path: Path, text: IO[str], split: str) -> Iterator[Record]:
    rows = _rows_of_one_value(path, text, split)
    if rows is None and split != "train":
        raise ValueError(f'{path} is one table, with no split "{split}". Name the file of that split instead.')
    text.seek(0)
    unit = "line" if rows is None else "row"
    for number, source in enumerate(text if rows is None else (bytes(row).decode() for row in rows), 1):
        where = f"{path}, {unit} {number}"
        try:
            record = _parse(source) if source.strip() else {}
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{where}: {getattr(error, 'msg', error)}. Each {unit} must be one JSON object.") from None
        if not isinstance(record, dict):
            raise ValueError(f"{where}: each {unit} must be one JSON object, not a list or a value.")
        if number == 1 and path.suffix.lower() == ".json" and _holds_columns(record):
            columns = [each.values() if isinstance(each, dict) else each for each in record.values()]
            for at, cells in enumerate(zip(*columns, strict=True), 1):
                yield Record(f"{path}, row {at}", dict(zip(record, cells, strict=True)))
        elif record:
            yield Record(where, record)


def _parse(source: str) -> Any:
    """A cell that is a decimal number stays as it was written, so that 1.10 does not become 1.1."""
    record = json.loads(source, parse_constant=lambda name: None)
    json.dumps(record, ensure_ascii=False).encode()  # half a character is not text
    if isinstance(record, dict) and any(isinstance(value, float) for value in record.values()):
        written = json.loads(source, parse_float=lambda text: text.removesuffix(".0"))
        return {key: written[key] if isinstance(value, float) else value for key, value in record.items()}
    return record


def _holds_columns(record: dict[str, Any]) -> bool:
    def is_column(value: Any) -> bool:
        if isinstance(value, dict):
            return all(key.isdecimal() for key in value)
        return isinstance(value, list) and not any(isinstance(each, dict) for each in value)

    return all(map(is_column, record.values())) and len({len(each) for each in record.values()}) == 1


def _rows_of_one_value(path: Path, text: IO[str], split: str) -> list[msgspec.Raw] | None:
    """Returns the rows of a file that is one JSON value, or None if it has an object on each line."""
    first_line = next((line for line in iter(partial(text.readline, 2**20), "") if line.strip()), "")
    start = "".join(first_line[:200].split())
    keys = WRAPPERS if split == "train" else (split,)
    is_wrapped = any(f'"{key}":[' in start for key in (*WRAPPERS, "test", "validation"))
    if not (start == "{" or start.startswith("[") or is_wrapped):
        return None
    text.seek(0)
    data = text.buffer.read()  # type: ignore[attr-defined]
    try:
        whole = msgspec.json.decode(data, type=list[msgspec.Raw] | dict[str, msgspec.Raw])
        if isinstance(whole, dict) and (wrapped := next((whole[key] for key in keys if key in whole), None)):
            return msgspec.json.decode(wrapped, type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        if first_line.rstrip().endswith(("}", "]")):
            return None
        raise ValueError(f"{path}: {error}. It must be a JSON array of objects, or have one on each line.") from None
    if split != "train":
        return None
    return whole if isinstance(whole, list) else [msgspec.Raw(data)]
