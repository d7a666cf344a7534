"""Finds a record's cells by their columns' names, in any case. A name with dots reaches into nested fields."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

Names = Sequence[Sequence[str]]  # groups of names, the preferred group first. Two columns of one group are ambiguous

OPTIONAL = ("messages", "conversations", "completion")  # in a table of mixed layouts, null in the others' rows


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def listing(columns: Iterable[str]) -> str:
    return "The columns are: " + ", ".join(f'"{name.strip()[:40]}"' for name in columns)


class Cells:
    def __init__(self, cells: dict[str, Any]) -> None:
        self.by_column = cells
        self.used: list[tuple[str, str]] = []  # each name that `find` has found, with its column
        self._by_key: dict[str, list[str]] = {}
        for column, value in cells.items():
            if value is not None or column_key(column) not in OPTIONAL:
                self._by_key.setdefault(column_key(column), []).append(column)

    def find(self, groups: Names, cure: str = "Rename one") -> tuple[str, Any]:
        """Returns the name that was found and its value, or "" and None. It notes the column as used."""
        for group in groups:
            found = self.matches(group)
            if len(found) > 1:
                one, other = (column.strip() for _, column, _ in found[:2])
                raise ValueError(f'both "{one}" and "{other}" could be meant. {cure}. {listing(self.by_column)}')
            if found:
                name, column, value = found[0]
                self.used.append((name, column))
                return name, value
        return "", None

    def named(self, name: str, setting: str) -> Any:
        """Returns the cell of a column that the user has named."""
        found, value = self.find([[column_key(name)]])
        if not found and column_key(name) not in map(column_key, self.by_column):
            raise ValueError(f'{setting} names "{name}", which is not there. {listing(self.by_column)}')
        return value

    def matches(self, names: Iterable[str]) -> list[tuple[str, str, Any]]:
        """Returns the name, the column and the value of each cell that has one of these names."""
        found = []
        for name in names:
            if name in self._by_key:
                found += [(name, column, self.by_column[column]) for column in self._by_key[name]]
            elif "." in name:
                outer, *path = name.split(".")
                inner = ((column, _nested(self.by_column[column], path)) for column in self._by_key.get(outer, []))
                found += [(name, column, value) for column, value in inner if value is not None]
        return found


def _nested(value: Any, path: Iterable[str]) -> Any:
    for part in path:
        inner = dict(enumerate(value)) if isinstance(value, list) else value if isinstance(value, dict) else {}
        value = next((each for key, each in inner.items() if column_key(str(key)) == part), None)
    return value
