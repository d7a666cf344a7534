"""This module reads a table's records as rows, each with a prompt and an answer, whichever layout the table has."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_envs._data import images
from rl_envs._data.cells import Message, is_chat, messages_of, text_of
from rl_envs._data.columns import (
    ANSWERS,
    COMPLETIONS,
    CONTEXT_NAMES,
    OPTIONS_NAMES,
    PROMPT_NAMES,
    SYSTEM_NAMES,
    Cells,
    Columns,
    NameGroups,
    column_key,
    list_columns,
)
from rl_envs._data.options import option_columns, option_labels, option_texts
from rl_envs._data.prompts import build_prompt, passage_text, template_names
from rl_envs._data.sheets import Record
from rl_envs._data.tables import Table
from rl_envs._notes import Listener

# Nobody expects the model to see these columns.
BOOKKEEPING = {"id", "idx", "index", "uid", "(unnamed)", "data_source", "ability", "extra_info"}
CHECKED_ROWS = 1000  # this many rows are checked for prompts that cannot tell their answers apart
MAX_HEADER_CELL_CHARACTERS = 200


@dataclass
class Row:
    """A row is a record whose columns have been given their meanings."""

    where: str  # its place in the file, for error messages
    messages: list[Message]
    inputs: list[str]  # the texts before any template and the images' hashes, which decide the row's side of the split
    answer: Any  # the cell as it is, or None if the table has no answer column
    answer_column: str
    options: list[str]  # of a multiple-choice question
    option_labels: list[str]  # that the table gives the options, if any
    main_cell: Any  # the question or the chat, without any context or options
    tools: Any
    all_text: bool  # whether every cell is text, as in a CSV file
    cells: Mapping[str, Any]  # all of them, by column

    @property
    def listing(self) -> str:
        """Returns the sentence of an error message that lists the table's columns."""
        return list_columns(self.cells)


@dataclass
class Reader:
    """A reader yields the rows of one table, and notices which columns the model never sees."""

    table: Table
    columns: Columns
    left_out: list[str] = field(default_factory=list)  # the columns that no row has used, once all rows are read

    def rows(self) -> Iterator[Row]:
        """Yields each row. Raises ValueError or OSError, with the place of the fault."""
        filled_columns: dict[str, None] = {}  # a set that keeps the table's order
        used_columns: set[str] = set()
        first_rows: list[Row] = []
        first_cells = None
        for record in self.table.records(self._is_header):
            cells = Cells(record.cells)
            first_cells = first_cells or cells
            try:
                row = _read_row(record, cells, self.columns, self.table.folder)
                _check_same_layout(cells, first_cells)
            except ValueError as error:
                raise ValueError(f"{record.where}: {error}.") from None
            filled_columns |= {column: None for column, value in record.cells.items() if value not in (None, "")}
            used_columns |= cells.used_columns
            if len(first_rows) < CHECKED_ROWS:
                first_rows.append(row)
            yield row

        unused = [column.strip() or "(unnamed)" for column in filled_columns if column not in used_columns]
        self.left_out = list(dict.fromkeys(unused))
        if self.left_out and not self._user_chose_the_prompt:
            self._check_prompts_differ(first_rows)

    def report_unused_columns(self, listener: Listener) -> None:
        """Names the unused columns. That is a warning only if the user has named no column at all."""
        chose_both = self._user_chose_the_prompt and self.columns.answer
        if chose_both or not self.left_out:
            return
        only_bookkeeping = all(column_key(column) in BOOKKEEPING for column in self.left_out)
        if self._user_chose_the_prompt or self.columns.answer or self.columns.for_functions or only_bookkeeping:
            listener.say(self._left_out_message())
        else:
            listener.warn(self._left_out_message())

    @property
    def _user_chose_the_prompt(self) -> bool:
        return bool(self.columns.prompt or self.columns.template)

    def _left_out_message(self) -> str:
        names = ", ".join(f'"{column}"' for column in self.left_out)
        setting = self.columns.setting("prompt_template")
        text = f"{self.table.name}: the model does not see these columns: {names}. {setting} can add any to the prompt."
        if any(column_key(column) in images.IMAGE_NAMES for column in self.left_out):
            text += " Images need a vision model. For Qwen3.5 or an endpoint, also add an [images] table."
        elif images.CHECK.get():
            text += f" If one holds images, set {self.columns.setting('image_column')}."
        return text

    def _check_prompts_differ(self, rows: list[Row]) -> None:
        prompts = {str(row.messages) for row in rows}
        answers = {repr(row.answer) for row in rows}
        if len(prompts) == 1 and len(answers) > 1:
            raise ValueError(f"every row has the same prompt, but the answers differ. {self._left_out_message()}")

    def _is_header(self, cells: list[str]) -> bool:
        """Tells whether a row of a sheet names a column of the prompt."""
        chosen = [self.columns.prompt] if self.columns.prompt else template_names(self.columns.template or "")
        wanted = {column_key(name) for name in chosen} or set(PROMPT_NAMES)
        if self.columns.image or images.CHECK.get():
            wanted |= {column_key(self.columns.image)} if self.columns.image else set(images.IMAGE_NAMES)
        return any(column_key(cell) in wanted for cell in cells if len(cell) < MAX_HEADER_CELL_CHARACTERS)


def _check_same_layout(cells: Cells, first: Cells) -> None:
    """Raises if a record lacks a column, such as its answer, and falls back on one that the first record left out."""
    if cells.by_column.keys() == first.by_column.keys():
        return
    lacking = first.used_columns - cells.by_column.keys()
    substitutes = (cells.used_columns - first.used_columns) & first.by_column.keys()
    if lacking and substitutes:
        raise ValueError(f'it has no "{min(lacking)}", as the first row has, and "{min(substitutes)}" is not that')


def _read_row(record: Record, cells: Cells, columns: Columns, folder: Path) -> Row:
    image_sources = images.take_images(cells, columns)
    image_cells = len(cells.used)
    if image_sources == [] and columns.template and not template_names(columns.template):
        raise ValueError("it has no image, which is all that tells this table's prompts apart")
    messages, main_cell, options = build_prompt(cells, columns, has_images=bool(image_sources))
    names_in_prompt = [cell.name for cell in cells.used[image_cells:]]
    messages = images.with_images(messages, image_sources, folder)

    system_prompt = text_of(cells.take([SYSTEM_NAMES]).value).strip()
    if system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})

    answer_column, answer = _take_answer(cells, columns, ends_in_reply=messages[-1]["role"] == "assistant")
    if answer_column in names_in_prompt:
        setting = columns.setting("answer_column")
        raise ValueError(f'the prompt would show the answer, "{answer_column}". Set {setting}, or leave it out')

    return Row(
        where=record.where,
        messages=messages,
        inputs=[*_input_texts(cells, names_in_prompt, answer_column), *map(images.hash_of, images.urls_in(messages))],
        answer=answer,
        answer_column=answer_column,
        options=options,
        option_labels=option_labels(cells) if options else [],
        main_cell=main_cell,
        tools=cells.take([["tools"]]).value if columns.for_sft else None,
        all_text=record.all_text,
        cells=record.cells,
    )


def _take_answer(cells: Cells, columns: Columns, ends_in_reply: bool) -> tuple[str, Any]:
    """Returns the answer's name and value. An empty cell gives "", and a table with no such column gives None."""
    setting = columns.setting("answer_column")
    if columns.answer:
        name = column_key(columns.answer)
        value = cells.take_named(columns.answer, setting)
    else:
        name, _, value = cells.take(_usual_answer_names(columns, ends_in_reply), f"Set {setting}")
        if not name:
            return "", None
    return name, "" if value is None else value


def _usual_answer_names(columns: Columns, ends_in_reply: bool) -> NameGroups:
    if not columns.for_sft:
        return ANSWERS
    if ends_in_reply:  # the chat has its reply, so a column such as "label" is not another one
        return [["completion"]]
    return COMPLETIONS


def _input_texts(cells: Cells, names_in_prompt: list[str], answer_column: str) -> list[str]:
    """Returns the texts of every column that is an input by its name, whether or not this prompt shows it.

    Other columns count only where the prompt has no question, since an instruction is often the same in all rows.
    """
    names = [*PROMPT_NAMES, *CONTEXT_NAMES, *OPTIONS_NAMES, *option_columns(cells)]
    has_question = any(name in PROMPT_NAMES and name != "instruction" for name in names_in_prompt)
    if not has_question:
        names += [name for name in names_in_prompt if name not in SYSTEM_NAMES]
    distinct_names = dict.fromkeys(name for name in names if name != answer_column)

    texts = []
    for name, _, value in cells.matches(distinct_names):
        if name in OPTIONS_NAMES:
            texts += option_texts(value)
        elif name in PROMPT_NAMES and is_chat(value) and not isinstance(value, dict):
            for message in messages_of(value, "user"):
                if message["role"] in ("user", "tool"):
                    texts.append(images.text_in(message["content"]))
        else:
            texts.append(passage_text(value))
    return [text for text in texts if text.strip()]
