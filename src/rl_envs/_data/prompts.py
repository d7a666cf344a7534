"""This module builds a prompt from a record's cells.

Only a known layout or the user's template puts a column in the prompt, since another may give the answer away.
"""

import re
from typing import Any, NamedTuple

from rl_envs._data.cells import Message, is_chat, messages_of, text_of
from rl_envs._data.columns import (
    CONTEXT_NAMES,
    OPTIONS_NAMES,
    PROMPT_NAMES,
    PROMPTS,
    Cells,
    Columns,
    column_key,
    list_columns,
)
from rl_envs._data.options import format_options, option_texts, take_options

TEMPLATE_FIELD = re.compile(
    r"""
    \{\{ | \}\}                     # a doubled brace stands for a single one
    | \{ (?P<name>[^{}]+) \}
    """,
    re.VERBOSE,
)
COLUMN_NAME = re.compile(r"\w[\w .-]*")


class RowPrompt(NamedTuple):
    messages: list[Message]
    main_cell: Any  # the question or the chat, without any context or options
    options: list[str]  # of a multiple-choice question


def build_prompt(cells: Cells, columns: Columns, has_images: bool = False) -> RowPrompt:
    """Builds the prompt, and marks the cells that it shows as used. Raises ValueError."""
    if columns.template:
        setting = columns.setting("prompt_template")
        if not (template_names(columns.template) or has_images):  # an image may be all that differs between rows
            example = '"{question}"'
            raise ValueError(
                f"{setting} names no column. Write one in braces, as in {example}. {list_columns(cells.by_column)}"
            )
        text = _fill_template(columns.template, cells, setting)
        return RowPrompt([{"role": "user", "content": text}], main_cell=text, options=[])

    name, main_cell = _take_main_cell(cells, columns)
    content = main_cell
    if isinstance(content, str) and not columns.for_sft:
        content = content.strip()
    messages = messages_of(content, "user")
    if is_chat(main_cell):
        return RowPrompt(messages, main_cell, options=[])

    instruction_input = ""
    if name == "instruction":  # Alpaca's layout
        instruction_input = passage_text(cells.take([["input"]]).value)
    context = ""
    options: list[str] = []
    if not columns.prompt:
        hint = f"Set {columns.setting('prompt_template')}"
        context = passage_text(cells.take([CONTEXT_NAMES], hint).value)
        options = take_options(cells, hint)

    paragraphs = [context, messages[0]["content"], instruction_input, format_options(options)]
    messages[0]["content"] = "\n\n".join(paragraph for paragraph in paragraphs if paragraph)
    return RowPrompt(messages, main_cell, options)


def template_names(template: str) -> list[str]:
    """Returns what the template has in braces."""
    return [field["name"] for field in TEMPLATE_FIELD.finditer(template) if field["name"]]


def passage_text(value: Any) -> str:
    """Returns a cell's text. Each item of a list gets a line."""
    if isinstance(value, list):
        return "\n".join(map(text_of, value))
    return text_of(value).strip()


def _take_main_cell(cells: Cells, columns: Columns) -> tuple[str, Any]:
    """Returns the name and the value of the cell that holds the question or the chat."""
    setting = columns.setting("prompt_column")
    hint = f"Set {setting} or {columns.setting('prompt_template')}"
    if columns.prompt:
        name = column_key(columns.prompt)
        value = cells.take_named(columns.prompt, setting)
    else:
        name, _, value = cells.take(PROMPTS, hint)
    if not name:
        raise ValueError(f"no prompt under {', '.join(PROMPT_NAMES)}. {hint}. {list_columns(cells.by_column)}")
    if value == [] or not text_of(value).strip():
        raise ValueError(f'no prompt: "{name}" is empty')
    return name, value


def _fill_template(template: str, cells: Cells, setting: str) -> str:
    """Fills in the fields in one pass, so that the cells' texts are never read as a template themselves."""

    def fill_field(field: re.Match[str]) -> str:
        name = field["name"]
        if not name:
            return "{" if field.group() == "{{" else "}"
        if not cells.matches([column_key(name)]) and not COLUMN_NAME.fullmatch(name):
            return field.group()  # it is meant literally, such as {"a": 1}
        value = cells.take_named(name, setting)
        if column_key(name) in OPTIONS_NAMES:
            return format_options(option_texts(value))
        return passage_text(value)

    return TEMPLATE_FIELD.sub(fill_field, template)
