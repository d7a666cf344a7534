"""Decides which columns of a table make the prompt, and which is the answer.

Only a known layout or the user's template puts a column in the prompt, since another may give the answer away.
"""

import re
import string
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from rl_envs._cells import Message, as_list, is_chat, messages_of, text_of
from rl_envs._notes import Listener
from rl_envs._sheets import Record
from rl_envs._tables import Table

# Each role is filled from the first of its groups that the table has. Two columns of one group are ambiguous.
Names = Sequence[Sequence[str]]
PROMPTS: Names = [
    ("messages", "conversations"),
    ("prompt", "question", "problem", "instruction"),
    ("input", "query"),
    ("text", "sentence"),
]
ANSWERS: Names = [
    ("answer", "answers", "target", "label", "final_answer", "answerkey", "ground_truth", "reward_model.ground_truth"),
    ("solution", "output", "completion", "response"),
]
COMPLETIONS: Names = [
    ("completion",),
    ("solution",),
    ("response", "output", "answer", "target", "label", "reward_model.ground_truth"),
]
SYSTEM: Names = [("system", "system_prompt")]
CONTEXT: Names = [("context", "passage")]
OPTIONS: Names = [("choices", "options")]
FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")  # of a template. Other braces, as in \boxed{}, are text
BOOKKEEPING = {"id", "idx", "index", "uid", "(unnamed)", "data_source", "ability", "extra_info"}
CHECKED_ROWS = 1000  # for prompts that cannot tell their answers apart


@dataclass(frozen=True)
class Columns:
    """What the user has said of the columns."""

    prompt: str | None = None
    answer: str | None = None
    template: str | None = None
    for_sft: bool = False

    def setting(self, name: str) -> str:
        return f"sft.{name.replace('answer', 'completion')}" if self.for_sft else name


@dataclass
class Row:
    where: str
    messages: list[Message]
    inputs: list[str]  # the texts of the prompt, before any template. They decide the row's side of the split
    answer: Any  # the cell as it is. None if the table has no answer column
    answer_column: str
    options: list[str]  # of a multiple-choice question
    main_cell: Any
    tools: Any
    all_text: bool
    columns: Iterable[str]

    @property
    def listing(self) -> str:
        return _listing(self.columns)


@dataclass
class Reader:
    table: Table
    columns: Columns
    left_out: dict[str, None] = field(default_factory=dict)  # the columns that no row has used, once all are read

    def rows(self) -> Iterator[Row]:
        """Raises ValueError or OSError, with the place of the fault."""
        seen, used, first_rows = dict[str, None](), set[str](), list[Row]()
        for record in self.table.records(self._is_header):
            cells = _Cells(record.cells)
            try:
                row = _row(record, cells, self.columns)
            except ValueError as error:
                raise ValueError(f"{record.where}: {error}.") from None
            seen |= {name: None for name, value in record.cells.items() if value not in (None, "")}
            used |= cells.used
            if len(first_rows) < CHECKED_ROWS:
                first_rows.append(row)
            yield row
        self.left_out = {name.strip() or "(unnamed)": None for name in seen if name not in used}
        if self.left_out and not (self.columns.prompt or self.columns.template):
            self._check_prompts_differ(first_rows)

    def tell_left_out(self, listener: Listener) -> None:
        """It is a warning only if the prompt may lack something that the user did not choose to leave out."""
        is_meant = self.columns.prompt or self.columns.template or set(map(column_key, self.left_out)) <= BOOKKEEPING
        if self.left_out:
            (listener.say if is_meant else listener.warn)(self.note())

    def note(self) -> str:
        """Names the columns that were left out. It is empty if there are none."""
        if not self.left_out:
            return ""
        names, setting = ", ".join(f'"{name}"' for name in self.left_out), self.columns.setting("prompt_template")
        return f"{self.table.name}: the model does not see these columns: {names}. {setting} can add any to the prompt."

    def _check_prompts_differ(self, rows: list[Row]) -> None:
        prompts, pairs = {str(row.inputs) for row in rows}, {str((row.inputs, row.answer)) for row in rows}
        if len(prompts) == 1 < len(pairs):
            raise ValueError(f"every row has the same prompt, but the answers differ. {self.note()}")

    def _is_header(self, cells: list[str]) -> bool:
        chosen = [self.columns.prompt] if self.columns.prompt else FIELD.findall(self.columns.template or "")
        wanted = {column_key(name) for name in chosen if name} or {name for group in PROMPTS for name in group}
        return any(column_key(cell) in wanted for cell in cells if len(cell) < 200)


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _listing(columns: Iterable[str]) -> str:
    return "The columns are: " + ", ".join(f'"{name.strip()[:40]}"' for name in columns)


class _Cells:
    """One record's cells, found by name in any case. A name with dots reaches into nested fields."""

    def __init__(self, cells: dict[str, Any]) -> None:
        self._cells, self.used = cells, set[str]()
        self._by_key: dict[str, list[str]] = {}
        for name, value in cells.items():
            if value is not None:
                self._by_key.setdefault(column_key(name), []).append(name)

    def listing(self) -> str:
        return _listing(self._cells)

    def find(self, groups: Names, setting: str) -> tuple[str, Any]:
        """Returns the name that was found and its value, or "" and None."""
        for group in groups:
            found = [(name, *each) for name in group for each in self._lookup(name)]
            if len(found) > 1:
                one, other = (column.strip() for _, column, _ in found[:2])
                raise ValueError(f'both "{one}" and "{other}" could be meant. Set {setting}. {self.listing()}')
            if found:
                name, column, value = found[0]
                self.used.add(column)
                return name, value
        return "", None

    def named(self, name: str, setting: str) -> Any:
        """The cell of a column that the user has named."""
        found, value = self.find([[column_key(name)]], "another name for one of them")
        if not found and not any(column_key(each) == column_key(name) for each in self._cells):
            raise ValueError(f'{setting} names "{name}", which is not there. {self.listing()}')
        return value

    def _lookup(self, key: str) -> list[tuple[str, Any]]:
        if columns := self._by_key.get(key):
            return [(column, self._cells[column]) for column in columns]
        if "." not in key:
            return []
        outer, *path = key.split(".")
        found = [(column, _nested(self._cells[column], path)) for column in self._by_key.get(outer, [])]
        return [(column, value) for column, value in found if value is not None]


def _nested(value: Any, path: Iterable[str]) -> Any:
    for part in path:
        inner = dict(enumerate(value)) if isinstance(value, list) else value if isinstance(value, dict) else {}
        value = next((each for key, each in inner.items() if column_key(str(key)) == part), None)
    return value


def _row(record: Record, cells: _Cells, columns: Columns) -> Row:
    options: list[str] = []
    if columns.template:
        main, inputs = _fill(columns.template, cells, columns.setting("prompt_template"))
        messages, name = [{"role": "user", "content": main}], ""
        in_prompt = set(cells.used)
    else:
        name, main = _main_cell(cells, columns)
        in_prompt = set(cells.used)
        messages = messages_of(main if columns.for_sft or not isinstance(main, str) else main.strip(), "user")
        inputs = [text_of(each["content"]) for each in messages if each["role"] in ("user", "tool")]
        if not is_chat(main):
            messages[0]["content"], inputs, options = _joined(name, messages[0]["content"], cells, columns)
    system = text_of(cells.find(SYSTEM, "another name for one of them")[1]).strip()
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})

    setting, used_before = columns.setting("answer_column"), cells.used
    cells.used = set()
    if columns.answer:
        answer_column, answer = column_key(columns.answer), cells.named(columns.answer, setting)
        answer = "" if answer is None else answer
    elif columns.for_sft and messages[-1]["role"] == "assistant":
        answer_column, answer = cells.find(COMPLETIONS[:1], setting)
    else:
        answer_column, answer = cells.find(COMPLETIONS if columns.for_sft else ANSWERS, setting)
    if cells.used & in_prompt and "." not in answer_column:
        raise ValueError(f'the prompt would show the answer, "{answer_column}". Set {setting}, or leave it out')
    cells.used |= used_before
    tools = cells.find([("tools",)], "")[1] if columns.for_sft else None
    return Row(
        record.where, messages, inputs, answer, answer_column, options, main, tools, record.all_text, record.cells
    )


def _main_cell(cells: _Cells, columns: Columns) -> tuple[str, Any]:
    setting = columns.setting("prompt_column")
    if columns.prompt:
        name, value = column_key(columns.prompt), cells.named(columns.prompt, setting)
    else:
        name, value = cells.find(PROMPTS, f"{setting} or {columns.setting('prompt_template')}")
    if not name:
        known = ", ".join(each for group in PROMPTS for each in group)
        raise ValueError(
            f"no prompt under {known}. Set {setting} or {columns.setting('prompt_template')}. {cells.listing()}"
        )
    if value == [] or not text_of(value).strip():
        raise ValueError(f'no prompt: "{name}" is empty')
    return name, value


def _joined(name: str, text: str, cells: _Cells, columns: Columns) -> tuple[str, list[str], list[str]]:
    """Adds what the common layouts put beside a question. Returns the prompt, its inputs, and any options."""
    setting = columns.setting("prompt_template")
    after = _passage(cells.find([("input",)], setting)[1]) if name == "instruction" else ""
    before, options = "", list[str]()
    if not columns.prompt:
        before, options = _passage(cells.find(CONTEXT, setting)[1]), _options(cells, setting)
    prompt = "\n\n".join(filter(None, [before, text, after, _lettered(options)]))
    return prompt, [each for each in (before, text, after, *options) if each], options


def _passage(value: Any) -> str:
    return "\n".join(map(text_of, value)) if isinstance(value, list) else text_of(value).strip()


def _options(cells: _Cells, setting: str) -> list[str]:
    value = as_list(cells.find(OPTIONS, setting)[1])
    if value is not None:
        return _option_texts(value)
    for prefix in ("", "option_", "choice_"):
        used, options = set(cells.used), []
        for letter in string.ascii_lowercase:
            name, option = cells.find([(prefix + letter,)], setting)
            if not name:
                break
            options.append(text_of(option).strip())
        if len(options) > 1:
            while options and not options[-1]:
                options.pop()
            return options
        cells.used = used
    return []


def _option_texts(value: Any) -> list[str]:
    if isinstance(value, dict):  # {"text": [...], "label": [...]}, or {"A": ..., "B": ...}
        value = value["text"] if "text" in value else [each for _, each in sorted(value.items()) if each is not None]
    if not isinstance(value, list):
        return [text_of(value).strip()] if text_of(value).strip() else []
    return [text_of(each.get("text", each) if isinstance(each, dict) else each).strip() for each in value]


def _lettered(options: list[str]) -> str:
    """Options that are one text, or that have their letters already, are shown as they are."""
    has_letters = all(
        re.match(rf"\(?{letter}[.):]\s", each) for letter, each in zip(string.ascii_uppercase, options, strict=False)
    )
    if has_letters or not 1 < len(options) <= len(string.ascii_uppercase):
        return "\n".join(options)
    return "\n".join(f"{letter}. {each}" for letter, each in zip(string.ascii_uppercase, options, strict=False))


def _fill(template: str, cells: _Cells, setting: str) -> tuple[str, list[str]]:
    """Returns the prompt, and the texts that went into it. Those are never read as a template themselves."""
    inputs: dict[str, list[str]] = {}

    def replace(found: re.Match[str]) -> str:
        if not found[1]:
            return found[0][0]
        key, value = column_key(found[1]), cells.named(found[1], setting)
        inputs[key] = _option_texts(as_list(value)) if key in OPTIONS[0] else [_passage(value)]
        return _lettered(inputs[key])

    prompt = FIELD.sub(replace, template)
    if not inputs:
        raise ValueError(f'{setting} names no column. Write one in braces, as in "{{question}}". {cells.listing()}')
    return prompt, [text for texts in inputs.values() for text in texts if text]
