"""Reads prompts and answers from a JSONL or CSV file, as people save them."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

PROMPT_NAMES = ("prompt", "question", "problem", "input", "instruction", "messages")
CONTEXT_NAMES = ("system", "system_prompt", "context", "passage", "choices", "options")  # a prompt needs these
ANSWER_NAMES = ("answer", "target", "solution", "output", "label")
MAX_BYTES = 2**30
HEADER_ROWS = 20  # how far down a title may push the header


@dataclass
class Row:
    where: str  # for error messages
    prompt: Any
    answer: str  # empty if the row has none


def read_records(path: Path, prompts: Sequence[str]) -> Iterator[tuple[int, list[tuple[str, Any]]]]:
    """Each record's line and cells. A CSV file's header is found by one of the names in `prompts`."""
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv"):
        raise ValueError(f"{path}: only .jsonl, .csv and .tsv files are read. Save it as one of them.")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"{path} is larger than the limit of 1 GiB. Use a part of it.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise OSError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ValueError(f'{path}: this is not UTF-8 text. Save it as UTF-8, or as "CSV UTF-8".') from None
    return _json_records(path, text) if "json" in path.suffix.lower() else _csv_records(path, text, prompts)


def read_rows(file: str, prompt_column: str | None = None, answer_column: str | None = None) -> list[Row]:
    path = Path(file).expanduser()
    prompts = [column_key(prompt_column)] if prompt_column else PROMPT_NAMES
    answers = [column_key(answer_column)] if answer_column else ANSWER_NAMES
    rows = []
    for line, cells in read_records(path, prompts):
        where = f"{path}, line {line}"
        prompt, answer = (
            find_cell(cells, prompts, where, "prompt_column"),
            find_cell(cells, answers, where, "answer_column"),
        )
        if not prompt:
            raise ValueError(
                f"{where}: no prompt. It is looked for under {', '.join(prompts)}; prompt_column names another."
            )
        if not prompt_column and (
            extra := [name for name, value in cells if value and column_key(name) in CONTEXT_NAMES]
        ):
            raise ValueError(
                f'{where}: the model would not see "{extra[0]}". Add it to the prompt, or set prompt_column.'
            )
        if isinstance(answer, list | dict):
            raise ValueError(f"{where}: the answer must be one text or number, not a list or an object.")
        rows.append(Row(where, prompt, answer if isinstance(answer, str) else json.dumps(answer).removesuffix(".0")))
    if not rows:
        raise ValueError(f"{path} holds no examples.")
    if answer_column and not any(row.answer for row in rows):
        raise ValueError(f'{path} has nothing under answer_column = "{answer_column}".')
    return rows


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def find_cell(cells: list[tuple[str, Any]], names: Sequence[str], where: str, setting: str) -> Any:
    found = [(name, value) for name, value in cells if column_key(name) in names]
    if len(found) > 1:
        raise ValueError(
            f'{where}: both "{found[0][0]}" and "{found[1][0]}" could be meant. Set {setting}, or rename one.'
        )
    value = found[0][1] if found else None
    return "" if value is None else value.strip() if isinstance(value, str) else value


def _json_records(path: Path, text: str) -> Iterator[tuple[int, list[tuple[str, Any]]]]:
    if text.lstrip().startswith("["):
        raise ValueError(f"{path} is a JSON array. Save it as JSONL, with one object on each line.")
    for number, line in enumerate(text.split("\n"), 1):
        try:
            record = json.loads(line) if line.strip() else {}
            json.dumps(record, ensure_ascii=False).encode()  # half a character is not text
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{path}, line {number}: {getattr(error, 'msg', error)}. Each line must be one JSON object."
            ) from None
        if not isinstance(record, dict):
            raise ValueError(f"{path}, line {number}: each line must be one JSON object, not a list or a value.")
        if record:
            yield number, list(record.items())


def _csv_records(path: Path, text: str, prompts: Sequence[str]) -> Iterator[tuple[int, list[tuple[str, Any]]]]:
    """The header is the first row that names the prompt's column, and the delimiter is the one that shows it."""
    csv.field_size_limit(MAX_BYTES)
    headers = [
        (len(cells) == 1, at, delimiter)
        for delimiter in ",;\t|"
        for at, cells in enumerate(
            islice(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), HEADER_ROWS)
        )
        if any(column_key(cell) in prompts for cell in cells)
    ]
    if not headers:
        raise ValueError(f"{path}: no header row has a column {' or '.join(prompts)}. Add one, or set prompt_column.")
    _, at, delimiter = min(headers)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        header = next(islice(reader, at, None))
        named = max(index for index, name in enumerate(header) if name.strip()) + 1
        line = reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[named:]):
                raise ValueError(
                    f"{path}, line {line}: more cells than the header has. Quote text that holds a {delimiter!r}."
                )
            if any(cell.strip() for cell in cells) and cells != header:
                yield line, list(zip(header, cells, strict=False))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line}: {error}. Check its quotes; one within a cell is written twice."
        ) from None
