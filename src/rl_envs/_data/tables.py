"""Reads the rows of a table, one at a time: CSV, TSV, JSON, JSONL, Parquet, Excel, or a Hugging Face dataset."""

import datetime
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import webencodings

from rl_envs._data.json_tables import json_records
from rl_envs._data.sheets import HEADER_ROWS, IsHeader, Record, csv_records, sheet_records

MAX_BYTES = 2**30  # of a text file
JSON_SUFFIXES, CSV_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, ".parquet", ".xlsx")
READ_AT_ONCE = 1000  # rows


@dataclass(frozen=True)
class Table:
    name: str  # a file, a folder of files, or OWNER/NAME on the Hub
    encoding: str | None = None  # of a text file without a byte order mark. None: UTF-8
    subset: str | None = None  # of a Hub dataset, or a workbook's sheet
    split: str = "train"

    def records(self, is_header: IsHeader) -> Iterator[Record]:
        """`is_header` tells a sheet's header from the title rows above it. Raises ValueError or OSError."""
        count = 0
        for record in self._read(is_header):
            count += 1
            yield record
        if not count:
            raise ValueError(f"{self.name} is empty: it holds no examples.")

    def _read(self, is_header: IsHeader) -> Iterator[Record]:
        path = Path(self.name).expanduser()
        suffix = path.suffix.lower()
        if path.is_dir() or self._is_on_the_hub(path):
            yield from self._dataset(path)
        elif not path.exists():
            raise OSError(f"{path}: No such file or directory.")
        elif suffix not in SUFFIXES:
            raise ValueError(f"{path}: only these files are read: {', '.join(SUFFIXES)}. Save it as one of them.")
        elif self.split != "train" and suffix != ".json":
            raise ValueError(f'{path} is one table, with no split "{self.split}". Name the file of that split instead.')
        elif suffix == ".parquet":
            yield from _parquet_records(path)
        elif suffix == ".xlsx":
            yield from _excel_records(path, self.subset, is_header)
        else:
            with open_text(path, self.encoding) as text:
                yield from (
                    csv_records(path, text, is_header)
                    if suffix in CSV_SUFFIXES
                    else json_records(path, text, self.split)
                )

    def _is_on_the_hub(self, path: Path) -> bool:
        """A mistyped path is not sent to the Hub."""
        names_a_file = path.suffix.lower() in (*SUFFIXES, ".txt", ".xls") or path.parent.exists()
        return self.name.count("/") == 1 and not names_a_file

    def _dataset(self, path: Path) -> Iterator[Record]:
        import datasets

        try:
            rows = datasets.load_dataset(str(path), self.subset, split=self.split)
        except Exception as error:
            raise OSError(f'cannot read "{self.name}" as a folder or a Hub dataset: {error}') from None
        yield from _arrow_records(self.name, rows.with_format("arrow").iter(READ_AT_ONCE), rows.features)


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[IO[str]]:
    """A byte order mark decides the encoding, as in a browser. Without one it is `encoding`, or else UTF-8."""
    if not webencodings.lookup(encoding or "utf-8"):
        raise ValueError(f'there is no encoding "{encoding}". Usual ones are "utf-8", "cp1252", "shift_jis" and "gbk".')
    with tempfile.TemporaryFile("w+", encoding="utf-8") as text:
        try:
            if path.stat().st_size > MAX_BYTES:
                raise ValueError(f"{path} is larger than the limit of 1 GiB. Save it as Parquet, or use a part of it.")
            with path.open("rb") as file:
                chunks = iter(partial(file.read, 2**20), b"")
                text.writelines(webencodings.iter_decode(chunks, encoding or "utf-8", errors="strict")[0])
        except OSError as error:
            raise OSError(f"{path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise ValueError(
                f'{path}: this is not {encoding or "UTF-8"} text. Save it as UTF-8 (in Excel, "CSV UTF-8"). '
                'For a table you may name its encoding instead, as in encoding = "cp1252".'
            ) from None
        text.seek(0)
        yield text


def _parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow
    from datasets import Features
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            features = Features.from_arrow_schema(file.schema_arrow)
            yield from _arrow_records(str(path), file.iter_batches(READ_AT_ONCE), features)
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None


def _arrow_records(name: str, batches: Iterable[Any], features: Any) -> Iterator[Record]:
    """A class label is stored as a number, and is read as its name. An unlabelled row has -1."""
    labels = {column: dict(enumerate(kind.names)) for column, kind in features.items() if hasattr(kind, "int2str")}
    singles = [column for column, kind in features.items() if getattr(kind, "dtype", "") == "float32"]
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        row |= {column: str(np.float32(row[column])) for column in singles if row[column] is not None}  # 0.1 stays 0.1
        yield Record(
            f"{name}, row {number}", row | {column: names.get(row[column]) for column, names in labels.items()}
        )


def _excel_records(path: Path, sheet: str | None, is_header: IsHeader) -> Iterator[Record]:
    import openpyxl

    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} cannot be read as an Excel workbook: {error}") from None

    def rows_of(name: str) -> Callable[[], Iterator[tuple[str, list[str]]]]:
        book[name].reset_dimensions()  # some programs state them wrongly
        return lambda: (
            (f"{path}, row {number}", list(map(_as_shown, row))) for number, row in enumerate(book[name].iter_rows(), 1)
        )

    try:
        names = [each.title for each in book.worksheets]
        if sheet and sheet not in names:
            raise ValueError(f'{path} has no sheet "{sheet}". Its sheets are: {", ".join(names)}.')
        tops = {name: islice(rows_of(name)(), HEADER_ROWS) for name in names}
        tables = [name for name, top in tops.items() if any(is_header(cells) for _, cells in top)]
        if not sheet and len(tables) > 1:
            raise ValueError(f'{path} has several tables: {", ".join(tables)}. Name one, as in subset = "{tables[0]}".')
        yield from sheet_records(rows_of(sheet or [*tables, *names][0]), is_header)
    finally:
        book.close()


def _as_shown(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # such as #N/A
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return str(value)
    if set(cell.number_format) == {"0"}:  # such as a postcode's 00000
        return f"{value:0{len(cell.number_format)}.15g}"
    if decimals := re.fullmatch(r"[#,]*0\.(0+)", cell.number_format):
        return f"{value:.{len(decimals[1])}f}"
    return f"{value * 100:.15g}%" if cell.number_format.endswith("%") else f"{value:.15g}"
