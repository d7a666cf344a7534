"""Reads and writes the header of a safetensors file: its length in eight bytes, then JSON that lists the tensors."""

import json
from typing import Any, BinaryIO

LENGTH_BYTES = 8
METADATA = "__metadata__"  # the one entry that is no tensor


def read_header(file: BinaryIO) -> dict[str, Any]:
    """Returns the header, and leaves the file at the start of the data, from where the tensors' offsets count."""
    length = int.from_bytes(file.read(LENGTH_BYTES), "little")
    return json.loads(file.read(length))


def write_header(file: BinaryIO, header: dict[str, Any]) -> None:
    text = json.dumps(header, separators=(",", ":")).encode()
    padding = -len(text) % 8  # so that the data stay aligned
    text += b" " * padding
    file.write(len(text).to_bytes(LENGTH_BYTES, "little"))
    file.write(text)
