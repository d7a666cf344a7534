"""Formats what the commands print outside a run's live view: warnings, JSON and tables."""

import json
import sys
from collections.abc import Sequence


def print_warning(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Returns a line for each row, with the cells aligned to the left in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)
