"""This module turns a grid of cells into records.

It takes a grid as people save one: under a title, with blank rows, and with any delimiter.
"""

import csv
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

HEADER_ROWS = 20  # a title may push the header this far down
DELIMITERS = ",;\t|"
MAX_CELL_CHARACTERS = 2**30

QUOTED_CELL = re.compile(r'[ ]* " (?P<text> (?:[^"]|"")* ) " [ ]*', re.VERBOSE)  # a quote within it is doubled
MARKDOWN_RULE = re.compile(r"```|[-: ]*---[-: ]*")  # a table that was copied from a chat has such lines
LINE_OF_TSV = re.compile(r"[^\n]*\S\t[^\n]*\n")  # text, a tab, and the rest of the line

Grid = Iterator[tuple[str, list[str]]]  # each row's place in its file, and its cells
IsHeader = Callable[[list[str]], bool]


class Record(NamedTuple):
    """A record is one row of a table as it is in the file, before its columns have any meaning."""

    where: str  # its place in the file, for error messages
    cells: dict[str, Any]  # by column
    all_text: bool = False  # whether every cell is text, so that a list can only be written out in one


class _DelimiterFit(NamedTuple):
    """This says how well a delimiter fits a file. Fits compare field by field, and the greatest wins."""

    shows_header: bool
    splits_header: bool = False
    header_earliness: int = 0  # minus the index of the header's row
    first_row_width: int = 0


def sheet_records(read_grid: Callable[[], Grid], is_header: IsHeader, delimiter: str = "") -> Iterator[Record]:
    """Yields the rows below the header. Each call of `read_grid` must start again at the top."""
    top_rows = [cells for _, cells in islice(read_grid(), HEADER_ROWS)]
    if not any(map(_count_filled, top_rows)):
        return
    header_index = _find_header(top_rows, is_header)
    header = top_rows[header_index]
    names = _column_names(header)

    for where, cells in islice(read_grid(), header_index + 1, None):
        if delimiter and _count_filled(cells[len(names) :]):
            raise ValueError(f"{where}: more cells than the header has. Quote text that holds a {delimiter!r}.")
        if not _count_filled(cells) or cells == header or MARKDOWN_RULE.fullmatch("".join(cells).strip()):
            continue
        texts = [cell.strip() for cell in cells]
        texts += [""] * (len(names) - len(texts))  # a row may end early
        yield Record(where, dict(zip(names, texts, strict=False)), all_text=True)


def csv_records(path: Path, text: IO[str], is_header: IsHeader) -> Iterator[Record]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    delimiter = max(DELIMITERS, key=partial(_fit_of_delimiter, text, is_header))
    if delimiter == "\t" and _has_a_row_on_each_line(text):
        read_grid = partial(_read_line_by_line, path, text)
    else:
        read_grid = partial(_read_with_quoting, path, text, delimiter)
    return sheet_records(read_grid, is_header, delimiter)


def _count_filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _find_header(rows: list[list[str]], is_header: IsHeader) -> int:
    """Returns the index of the header among the top rows."""
    candidates = [index for index, cells in enumerate(rows) if is_header(cells)]
    for index in candidates:
        if _count_filled(rows[index]) > 1:  # a known name that stands alone may be a title
            return index
    if candidates:
        return candidates[0]
    widths = [_count_filled(cells) for cells in rows]
    return widths.index(max(widths))


def _column_names(header: list[str]) -> list[str]:
    last_named = max(index for index, name in enumerate(header) if name.strip())
    names: list[str] = []
    for cell in header[: last_named + 1]:
        name = cell.strip()
        # A name that repeats gets trailing spaces, so that both cells are kept, and both are found under that name.
        while name in names:
            name += " "
        names.append(name)
    return names


def _fit_of_delimiter(text: IO[str], is_header: IsHeader, delimiter: str) -> _DelimiterFit:
    """The best delimiter is the one that shows a header, or else the one that makes the first row widest."""
    text.seek(0)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    top_rows = list(islice(reader, HEADER_ROWS)) or [[]]
    index = _find_header(top_rows, is_header)
    header = top_rows[index]
    if is_header(header):
        return _DelimiterFit(shows_header=True, splits_header=len(header) > 1, header_earliness=-index)
    first_row = next((cells for cells in top_rows if _count_filled(cells)), [])
    return _DelimiterFit(shows_header=False, first_row_width=_count_filled(first_row))


def _has_a_row_on_each_line(text: IO[str]) -> bool:
    text.seek(0)
    tab_counts = {line.count("\t") for line in text if line.strip()}
    return len(tab_counts) == 1


def _read_line_by_line(path: Path, text: IO[str]) -> Grid:
    """Reads a TSV file that was written without quoting, as many are. A quote is text, unless it wraps a whole cell."""
    text.seek(0)
    for number, line in enumerate(text, 1):
        cells = line.removesuffix("\n").split("\t")
        yield f"{path}, line {number}", [_unquote(cell) for cell in cells]


def _unquote(cell: str) -> str:
    quoted = QUOTED_CELL.fullmatch(cell)
    return quoted["text"].replace('""', '"') if quoted else cell


def _read_with_quoting(path: Path, text: IO[str], delimiter: str) -> Grid:
    text.seek(0)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1  # on which the next row starts
    try:
        for cells in reader:
            if delimiter == "\t" and any(LINE_OF_TSV.match(cell) for cell in cells):
                raise csv.Error("a quote opens a cell that swallows the next rows")
            yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line}: {error}. Check its quotes; one within a cell is written twice."
        ) from None
