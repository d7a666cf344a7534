"""Turns a grid of cells into records, as people save one: under a title, with blank rows, and with any delimiter."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

HEADER_ROWS = 20  # how far down a title may push the header
DELIMITERS = ",;\t|"
QUOTED = re.compile(r' *"((?:[^"]|"")*)" *')
MARKDOWN_RULE = re.compile(r"```|[-: ]*---[-: ]*")  # in a table that was copied from a chat

Cells = list[str]
Rows = Iterator[tuple[str, Cells]]  # each with its place
IsHeader = Callable[[Cells], bool]


class Record(NamedTuple):
    where: str  # for error messages
    cells: dict[str, Any]  # by column
    all_text: bool = False  # so that a list can only be written out in a cell


def sheet_records(rows: Callable[[], Rows], is_header: IsHeader, delimiter: str = "") -> Iterator[Record]:
    """`rows` reads the grid from its start."""
    top = [cells for _, cells in islice(rows(), HEADER_ROWS)]
    if not any(map(_filled, top)):
        return
    at = _header_row(top, is_header)
    header = top[at]
    names = _column_names(header)
    for where, cells in islice(rows(), at + 1, None):
        if delimiter and _filled(cells[len(names) :]):
            raise ValueError(f"{where}: more cells than the header has. Quote text that holds a {delimiter!r}.")
        if _filled(cells) and cells != header and not MARKDOWN_RULE.fullmatch("".join(cells).strip()):
            texts = [cell.strip() for cell in cells] + [""] * len(names)
            yield Record(where, dict(zip(names, texts, strict=False)), all_text=True)


def csv_records(path: Path, text: IO[str], is_header: IsHeader) -> Iterator[Record]:
    csv.field_size_limit(2**30)
    delimiter = _delimiter(text, is_header)
    read = _line_by_line if delimiter == "\t" and _has_a_row_on_each_line(text) else _quoted_rows
    return sheet_records(lambda: read(path, text, delimiter), is_header, delimiter)


def _filled(cells: Cells) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _header_row(top: list[Cells], is_header: IsHeader) -> int:
    """The first row that names a known column beside another, or else alone. Failing both, the first of the widest."""
    known = [at for at, cells in enumerate(top) if is_header(cells)]
    wide = [at for at in known if _filled(top[at]) > 1]
    return next(iter(wide + known), max(range(len(top)), key=lambda at: _filled(top[at])))


def _column_names(header: Cells) -> list[str]:
    """A name that repeats gets trailing spaces, so that both cells are kept, and are found under that name."""
    last = max(at for at, name in enumerate(header) if name.strip())
    names: list[str] = []
    for name in map(str.strip, header[: last + 1]):
        while name in names:
            name += " "
        names.append(name)
    return names


def _delimiter(text: IO[str], is_header: IsHeader) -> str:
    """The one that shows a header, or else the one that makes the first row widest."""

    def merit(delimiter: str) -> tuple[bool, bool, int, int]:
        text.seek(0)
        top = list(islice(csv.reader(text, delimiter=delimiter, skipinitialspace=True), HEADER_ROWS)) or [[]]
        at = _header_row(top, is_header)
        if is_header(top[at]):
            return True, len(top[at]) > 1, -at, 0
        return False, False, 0, _filled(next(filter(_filled, top), []))

    return max(DELIMITERS, key=merit)


def _has_a_row_on_each_line(text: IO[str]) -> bool:
    text.seek(0)
    tabs = {line.count("\t") for line in text if line.strip()}
    return len(tabs) == 1


def _line_by_line(path: Path, text: IO[str], delimiter: str) -> Rows:
    """Many TSV files are written without quoting. A quote is then text, unless it wraps a whole cell."""
    text.seek(0)
    for number, line in enumerate(text, 1):
        cells = line.removesuffix("\n").split(delimiter)
        unquoted = (found[1].replace('""', '"') if (found := QUOTED.fullmatch(cell)) else cell for cell in cells)
        yield f"{path}, line {number}", list(unquoted)


def _quoted_rows(path: Path, text: IO[str], delimiter: str) -> Rows:
    text.seek(0)
    reader, line = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            if delimiter == "\t" and any(re.match(r"[^\n]*\S\t[^\n]*\n", cell) for cell in cells):
                raise csv.Error("a quote opens a cell that swallows the next rows")
            yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line}: {error}. Check its quotes; one within a cell is written twice."
        ) from None
