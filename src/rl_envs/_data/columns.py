"""This module knows the usual names of columns, and finds a record's cells by name.

Case and the kind of separator do not matter in a name, and a name with dots reaches into nested fields.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

# The preferred group of names comes first. A table that has two columns of one group is ambiguous.
NameGroups = Sequence[Sequence[str]]

PROMPTS: NameGroups = [
    ("messages", "conversations"),
    ("prompt", "question", "problem", "instruction"),
    ("input", "query"),
    ("text", "sentence"),
]
PROMPT_NAMES = [name for group in PROMPTS for name in group]
SYSTEM_NAMES = ("system", "system_prompt")
CONTEXT_NAMES = ("context", "passage")
OPTIONS_NAMES = ("choices", "options")

# RL wants a short answer, and SFT a worked one, so they prefer different columns.
SHORT_ANSWER_NAMES = ("answer", "target", "label")
ANSWERS: NameGroups = [
    SHORT_ANSWER_NAMES,
    ("answers", "final_answer", "answerkey", "ground_truth", "reward_model.ground_truth"),
    ("solution", "output"),
    ("completion", "response"),
]
COMPLETIONS: NameGroups = [
    ("completion",),
    ("solution",),
    ("response", "output", "answer", "target", "label", "reward_model.ground_truth"),
]

# In a table of mixed layouts these are null in the rows of the other layouts, and then count as absent.
ABSENT_IF_NULL = ("messages", "conversations", "completion")


@dataclass(frozen=True)
class Columns:
    """These are the user's settings for the columns. Where one is None, a column with a usual name is taken."""

    prompt: str | None = None
    answer: str | None = None
    template: str | None = None
    for_sft: bool = False
    json_answers: bool = False  # whether each answer is a whole JSON object
    image: str | None = None
    for_functions: bool = False  # whether reward functions of the user's get all of them
    checks_answers: bool = True  # whether any ready-made reward reads the answers

    def setting(self, name: str) -> str:
        """Returns what the user's config calls a setting such as "answer_column", for a message."""
        if self.for_sft:
            return "sft." + name.replace("answer", "completion")
        return name


class Cell(NamedTuple):
    name: str  # by which it was found
    column: str  # as the table spells it
    value: Any


NO_CELL = Cell(name="", column="", value=None)


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """Returns the form in which names are compared. Both "Final Answer" and "final-answer" give "final_answer"."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def list_columns(columns: Iterable[str]) -> str:
    """Returns the sentence of an error message that lists the table's columns."""
    return "The columns are: " + ", ".join(f'"{name.strip()[:40]}"' for name in columns)


class Cells:
    """This looks up the cells of one record by name, and remembers which of them have been used."""

    def __init__(self, by_column: dict[str, Any]) -> None:
        self.by_column = by_column
        self.used: list[Cell] = []
        self._columns_by_key: dict[str, list[str]] = {}
        for column, value in by_column.items():
            key = column_key(column)
            if value is not None or key not in ABSENT_IF_NULL:
                self._columns_by_key.setdefault(key, []).append(column)

    @property
    def used_columns(self) -> set[str]:
        return {cell.column for cell in self.used}

    def take(self, groups: NameGroups, hint: str = "Rename one") -> Cell:
        """Returns the cell of the first group that has one, and marks it as used. Without any, it returns NO_CELL."""
        for group in groups:
            cells = self.matches(group)
            if len(cells) > 1:
                first = cells[0].column.strip()
                second = cells[1].column.strip()
                raise ValueError(
                    f'both "{first}" and "{second}" could be meant. {hint}. {list_columns(self.by_column)}'
                )
            if cells:
                self.used.append(cells[0])
                return cells[0]
        return NO_CELL

    def take_named(self, name: str, setting: str) -> Any:
        """Returns the value in a column that the user has named in `setting`, and marks it as used."""
        key = column_key(name)
        cell = self.take([[key]])
        if not cell.name and key not in map(column_key, self.by_column):
            raise ValueError(f'{setting} names "{name}", which is not there. {list_columns(self.by_column)}')
        return cell.value

    def matches(self, names: Iterable[str]) -> list[Cell]:
        """Returns every cell that has one of these names, without marking it as used."""
        cells = []
        for name in names:
            if name in self._columns_by_key:
                for column in self._columns_by_key[name]:
                    cells.append(Cell(name, column, self.by_column[column]))
            elif "." in name:
                outer_name, *path = name.split(".")
                for column in self._columns_by_key.get(outer_name, []):
                    value = _follow_path(self.by_column[column], path)
                    if value is not None:
                        cells.append(Cell(name, column, value))
        return cells


def _follow_path(value: Any, path: Iterable[str]) -> Any:
    for name in path:
        value = _field_of(value, name)
    return value


def _field_of(value: Any, name: str) -> Any:
    """Returns a dict's field or a list's item, or None if there is none."""
    if isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, inner in value.items():
            if column_key(str(key)) == name:
                return inner
    return None
