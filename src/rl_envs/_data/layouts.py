"""Decides which columns of a table make the prompt, and which is the answer.

Only a known layout or the user's template puts a column in the prompt, since another may give the answer away.
"""

import re
import string
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import dropwhile, takewhile
from typing import Any

from rl_envs._data.cells import Message, as_list, is_chat, messages_of, text_of
from rl_envs._data.columns import Cells, Names, column_key, listing
from rl_envs._data.sheets import Record
from rl_envs._data.tables import Table
from rl_envs._notes import Listener

PROMPTS: Names = [
    ("messages", "conversations"),
    ("prompt", "question", "problem", "instruction"),
    ("input", "query"),
    ("text", "sentence"),
]
PROMPT_NAMES = [name for group in PROMPTS for name in group]
ANSWERS: Names = [
    ("answer", "target", "label"),
    ("answers", "final_answer", "answerkey", "ground_truth", "reward_model.ground_truth"),
    ("solution", "output"),
    ("completion", "response"),
]
COMPLETIONS: Names = [
    ("completion",),
    ("solution",),
    ("response", "output", "answer", "target", "label", "reward_model.ground_truth"),
]
SYSTEM: Names = [("system", "system_prompt")]
CONTEXT: Names = [("context", "passage")]
OPTIONS: Names = [("choices", "options")]
FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")  # of a template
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
    inputs: list[str]  # before any template. They decide the row's side of the split
    answer: Any  # the cell as it is. None if the table has no answer column
    answer_column: str
    options: list[str]  # of a multiple-choice question
    option_labels: list[str]  # that the table gives them, if any
    main_cell: Any
    tools: Any
    all_text: bool
    columns: Iterable[str]

    @property
    def listing(self) -> str:
        return listing(self.columns)


@dataclass
class Reader:
    table: Table
    columns: Columns
    left_out: dict[str, None] = field(default_factory=dict)  # the columns that no row has used, once all are read

    def rows(self) -> Iterator[Row]:
        """Raises ValueError or OSError, with the place of the fault."""
        seen, used, first_rows = dict[str, None](), set[str](), list[Row]()
        first: Cells | None = None
        for record in self.table.records(self._is_header):
            cells = Cells(record.cells)
            try:
                row = _row(record, cells, self.columns)
                _check_same_layout(cells, first := first or cells)
            except ValueError as error:
                raise ValueError(f"{record.where}: {error}.") from None
            seen |= {name: None for name, value in record.cells.items() if value not in (None, "")}
            used.update(column for _, column in cells.used)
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
        prompts, pairs = {str(row.messages) for row in rows}, {str((row.messages, row.answer)) for row in rows}
        if len(prompts) == 1 < len(pairs):
            raise ValueError(f"every row has the same prompt, but the answers differ. {self.note()}")

    def _is_header(self, cells: list[str]) -> bool:
        chosen = [self.columns.prompt] if self.columns.prompt else FIELD.findall(self.columns.template or "")
        wanted = {column_key(name) for name in chosen if name} or set(PROMPT_NAMES)
        return any(column_key(cell) in wanted for cell in cells if len(cell) < 200)


def _check_same_layout(cells: Cells, first: Cells) -> None:
    """A row that lacks its answer must not fall back on a column that the first row left out."""
    if cells.by_column.keys() != first.by_column.keys():
        used, usual = ({column for _, column in each.used} for each in (cells, first))
        for column in (used - usual) & first.by_column.keys():
            if lacking := usual - cells.by_column.keys():
                raise ValueError(f'it has no "{min(lacking)}", as the first row has, and "{column}" is not that')


def _row(record: Record, cells: Cells, columns: Columns) -> Row:
    messages, main, options = _prompt(cells, columns)
    in_prompt = [name for name, _ in cells.used]
    system = text_of(cells.find(SYSTEM)[1]).strip()
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    answer_column, answer = _answer(cells, columns, has_replied=messages[-1]["role"] == "assistant")
    if answer_column in in_prompt:
        setting = columns.setting("answer_column")
        raise ValueError(f'the prompt would show the answer, "{answer_column}". Set {setting}, or leave it out')
    return Row(
        where=record.where,
        messages=messages,
        inputs=_inputs(cells, in_prompt, answer_column),
        answer=answer,
        answer_column=answer_column,
        options=options,
        option_labels=_option_labels(cells) if options else [],
        main_cell=main,
        tools=cells.find([("tools",)])[1] if columns.for_sft else None,
        all_text=record.all_text,
        columns=record.cells,
    )


def _prompt(cells: Cells, columns: Columns) -> tuple[list[Message], Any, list[str]]:
    """Returns the messages, the main column's cell, and any options."""
    if columns.template:
        text = _fill(columns.template, cells, columns.setting("prompt_template"))
        return [{"role": "user", "content": text}], text, []
    name, main = _main_cell(cells, columns)
    messages = messages_of(main if columns.for_sft or not isinstance(main, str) else main.strip(), "user")
    if is_chat(main):
        return messages, main, []
    after = _passage(cells.find([("input",)])[1]) if name == "instruction" else ""
    before, options = "", list[str]()
    if not columns.prompt:
        cure = f"Set {columns.setting('prompt_template')}"
        before = _passage(cells.find(CONTEXT, cure)[1])
        listed = cells.find(OPTIONS, cure)[1]
        lettered = [text_of(cells.find([(each,)])[1]).strip() for each in _option_columns(cells)]
        options = _without_empty_end(lettered) if listed is None else _option_texts(as_list(listed))
    messages[0]["content"] = "\n\n".join(filter(None, [before, messages[0]["content"], after, _lettered(options)]))
    return messages, main, options


def _main_cell(cells: Cells, columns: Columns) -> tuple[str, Any]:
    setting = columns.setting("prompt_column")
    cure = f"Set {setting} or {columns.setting('prompt_template')}"
    if columns.prompt:
        name, value = column_key(columns.prompt), cells.named(columns.prompt, setting)
    else:
        name, value = cells.find(PROMPTS, cure)
    if not name:
        raise ValueError(f"no prompt under {', '.join(PROMPT_NAMES)}. {cure}. {listing(cells.by_column)}")
    if value == [] or not text_of(value).strip():
        raise ValueError(f'no prompt: "{name}" is empty')
    return name, value


def _answer(cells: Cells, columns: Columns, has_replied: bool) -> tuple[str, Any]:
    setting = columns.setting("answer_column")
    if columns.answer:
        value = cells.named(columns.answer, setting)
        return column_key(columns.answer), "" if value is None else value
    groups = (COMPLETIONS[:1] if has_replied else COMPLETIONS) if columns.for_sft else ANSWERS
    name, value = cells.find(groups, f"Set {setting}")
    return name, "" if name and value is None else value


def _inputs(cells: Cells, in_prompt: list[str], answer_column: str) -> list[str]:
    """The texts of every column that is an input by its name, whether or not this prompt shows it.

    Other columns count only where the prompt has no question, since an instruction is often the same in all rows.
    """
    names = [*PROMPT_NAMES, *CONTEXT[0], *OPTIONS[0], *_option_columns(cells)]
    if not any(name in PROMPT_NAMES and name != "instruction" for name in in_prompt):
        names += [name for name in in_prompt if name not in SYSTEM[0]]
    texts = []
    for name, _, value in cells.matches(dict.fromkeys(each for each in names if each != answer_column)):
        if name in OPTIONS[0]:
            texts += _option_texts(as_list(value))
        elif name in PROMPT_NAMES and is_chat(value) and not isinstance(value, dict):
            texts += [
                text_of(each["content"]) for each in messages_of(value, "user") if each["role"] in ("user", "tool")
            ]
        else:
            texts.append(_passage(value))
    return [text for text in texts if text.strip()]


def _option_columns(cells: Cells) -> list[str]:
    """Names the columns such as A, B and C. A small a and b may be operands, unless the answer is a letter."""
    for prefix in ("", "option_", "choice_"):
        found = list(takewhile(bool, (cells.matches([prefix + letter]) for letter in string.ascii_lowercase)))
        if len(found) > 1:
            answers = [text_of(value).strip() for _, _, value in cells.matches(ANSWERS[0])]
            is_letter = any(len(each) == 1 and each.isalpha() for each in answers)
            return [each[0][0] for each in found] if prefix or found[0][0][1].isupper() or is_letter else []
    return []


def _without_empty_end(options: list[str]) -> list[str]:
    return list(dropwhile(lambda option: not option, reversed(options)))[::-1]


def _passage(value: Any) -> str:
    return "\n".join(map(text_of, value)) if isinstance(value, list) else text_of(value).strip()


def _option_texts(value: Any) -> list[str]:
    if isinstance(value, dict):  # {"text": [...], "label": [...]}, or {"A": ..., "B": ...}
        value = value["text"] if "text" in value else [each for _, each in sorted(value.items()) if each is not None]
    if not isinstance(value, list):
        return [text_of(value).strip()] if text_of(value).strip() else []
    return [text_of(each.get("text", each) if isinstance(each, dict) else each).strip() for each in value]


def _option_labels(cells: Cells) -> list[str]:
    value = next((value for _, _, value in cells.matches(OPTIONS[0])), None)
    if isinstance(value, dict):
        labels = value.get("label") if "text" in value else sorted(key for key in value if value[key] is not None)
    else:
        labels = [each.get("label") for each in value if isinstance(each, dict)] if isinstance(value, list) else []
    return [text_of(each) for each in labels or []]


def _lettered(options: list[str]) -> str:
    """Options that are one text, or that have their letters already, are shown as they are."""
    has_letters = all(
        re.match(rf"\(?{letter}[.):]\s", each) for letter, each in zip(string.ascii_uppercase, options, strict=False)
    )
    if has_letters or not 1 < len(options) <= len(string.ascii_uppercase):
        return "\n".join(options)
    return "\n".join(f"{letter}. {each}" for letter, each in zip(string.ascii_uppercase, options, strict=False))


def _fill(template: str, cells: Cells, setting: str) -> str:
    """The cells' texts are never read as a template themselves."""

    def replace(found: re.Match[str]) -> str:
        if not found[1]:
            return found[0][0]
        if not (cells.matches([column_key(found[1])]) or re.fullmatch(r"\w[\w .-]*", found[1])):
            return found[0]  # such as {"a": 1}
        value = cells.named(found[1], setting)
        return _lettered(_option_texts(as_list(value))) if column_key(found[1]) in OPTIONS[0] else _passage(value)

    if not any(FIELD.findall(template)):
        example = '"{question}"'
        raise ValueError(f"{setting} names no column. Write one in braces, as in {example}. {listing(cells.by_column)}")
    return FIELD.sub(replace, template)
