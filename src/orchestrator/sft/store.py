"""This module holds SFT's examples in a temporary file, so that the data may be larger than memory."""

import os
import tempfile
from array import array

import msgspec

from orchestrator.sft.data import SftExample


class ExampleStore:
    """Acts as a list of examples, and keeps only their offsets in memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._offsets = array("Q", [0])  # where each example starts, and where the last one ends

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, row: int) -> SftExample:
        start = self._offsets[row]
        length = self._offsets[row + 1] - start
        return msgspec.json.decode(os.pread(self._file.fileno(), length, start), type=SftExample)

    def append(self, example: SftExample) -> None:
        data = msgspec.json.encode(example)
        self._file.write(data)
        self._offsets.append(self._offsets[-1] + len(data))
