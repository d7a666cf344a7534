"""Holds SFT's examples in a temporary file, so that the data may be larger than memory."""

import os
import tempfile
from array import array

import msgspec

from orchestrator.sft.data import SftExample


class ExampleStore:
    def __init__(self) -> None:
        self._file, self._starts = tempfile.TemporaryFile(buffering=0), array("Q", [0])  # noqa: SIM115

    def __len__(self) -> int:
        return len(self._starts) - 1

    def add(self, example: SftExample) -> None:
        data = msgspec.json.encode(example)
        self._file.write(data)
        self._starts.append(self._starts[-1] + len(data))

    def __getitem__(self, row: int) -> SftExample:
        start, end = self._starts[row], self._starts[row + 1]
        return msgspec.json.decode(os.pread(self._file.fileno(), end - start, start), type=SftExample)
