"""This module reads the records of a table: CSV, TSV, JSON, JSONL, Parquet, Excel, or a Hugging Face dataset."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import webencodings

from rl_envs._data.excel import excel_records
from rl_envs._data.json_tables import json_records
from rl_envs._data.sheets import IsHeader, Record, csv_records

MAX_BYTES = 2**30  # of a text file
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, ".parquet", ".xlsx")
ROWS_PER_READ = 1000
BYTES_PER_READ = 2**20


@dataclass(frozen=True)
class Table:
    """A table says where the user's data is. Its records are read one at a time, so it may be large."""

    name: str  # a file, a folder of files, or OWNER/NAME on the Hub
    encoding: str | None = None  # of a text file without a byte order mark. None: UTF-8
    subset: str | None = None  # of a Hub dataset, or a workbook's sheet
    split: str = "train"

    @property
    def folder(self) -> Path:
        """The folder to which the paths in its cells are relative."""
        path = Path(self.name).expanduser()
        return path if path.is_dir() else path.parent

    def records(self, is_header: IsHeader) -> Iterator[Record]:
        """Yields each record, or raises ValueError or OSError. `is_header` tells a sheet's header from a title."""
        is_empty = True
        for record in self._read(is_header):
            is_empty = False
            yield record
        if is_empty:
            raise ValueError(f"{self.name} is empty: it holds no examples.")

    def _read(self, is_header: IsHeader) -> Iterator[Record]:
        path = Path(self.name).expanduser()
        suffix = path.suffix.lower()
        if path.is_dir() or self._is_on_the_hub(path):
            yield from self._dataset_records(path)
        elif not path.exists():
            raise OSError(f"{path}: No such file or directory.")
        elif suffix not in SUFFIXES:
            raise ValueError(f"{path}: only these files are read: {', '.join(SUFFIXES)}. Save it as one of them.")
        elif self.split != "train" and suffix != ".json":
            raise ValueError(f'{path} is one table, with no split "{self.split}". Name the file of that split instead.')
        elif suffix == ".parquet":
            yield from _parquet_records(path)
        elif suffix == ".xlsx":
            yield from excel_records(path, self.subset, is_header)
        elif suffix in CSV_SUFFIXES:
            with open_text(path, self.encoding) as text:
                yield from csv_records(path, text, is_header)
        else:
            with open_text(path, self.encoding) as text:
                yield from json_records(path, text, self.split)

    def _is_on_the_hub(self, path: Path) -> bool:
        """Tells OWNER/NAME from a path, so that a mistyped path is not sent to the Hub."""
        names_a_file = path.suffix.lower() in (*SUFFIXES, ".txt", ".xls") or path.parent.exists()
        return self.name.count("/") == 1 and not names_a_file

    def _dataset_records(self, path: Path) -> Iterator[Record]:
        import datasets

        try:
            dataset = datasets.load_dataset(str(path), self.subset, split=self.split)
        except Exception as error:
            raise OSError(f'cannot read "{self.name}" as a folder or a Hub dataset: {error}') from None
        batches = dataset.with_format("arrow").iter(ROWS_PER_READ)
        yield from _arrow_records(self.name, batches, dataset.features)


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[IO[str]]:
    """Opens a temporary copy of a text file, in UTF-8.

    A byte order mark decides the file's encoding, as in a browser. Without one it is `encoding`, or else UTF-8.
    """
    if not webencodings.lookup(encoding or "utf-8"):
        raise ValueError(f'there is no encoding "{encoding}". Usual ones are "utf-8", "cp1252", "shift_jis" and "gbk".')
    with tempfile.TemporaryFile("w+", encoding="utf-8") as text:
        try:
            if path.stat().st_size > MAX_BYTES:
                raise ValueError(f"{path} is larger than the limit of 1 GiB. Save it as Parquet, or use a part of it.")
            with path.open("rb") as file:
                chunks = iter(partial(file.read, BYTES_PER_READ), b"")
                decoded_chunks, _ = webencodings.iter_decode(chunks, encoding or "utf-8", errors="strict")
                text.writelines(decoded_chunks)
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
            yield from _arrow_records(str(path), file.iter_batches(ROWS_PER_READ), features)
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None


def _arrow_records(name: str, batches: Iterable[Any], features: Any) -> Iterator[Record]:
    label_names = {}  # for each column of class labels, the name of each number
    float32_columns = []
    for column, feature in features.items():
        if hasattr(feature, "int2str"):
            label_names[column] = dict(enumerate(feature.names))
        elif getattr(feature, "dtype", "") == "float32":
            float32_columns.append(column)

    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        for column in float32_columns:
            if row[column] is not None:
                row[column] = str(np.float32(row[column]))  # so that 0.1 does not become 0.10000000149
        for column, names in label_names.items():
            row[column] = names.get(row[column])  # an unlabelled row has -1, which becomes None
        yield Record(f"{name}, row {number}", row)
