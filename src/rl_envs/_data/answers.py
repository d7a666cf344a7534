"""This module reads which answers a row accepts."""

import re
from typing import Any

from rl_envs._data.cells import WRITTEN_CHAT, Message, as_list, is_chat, json_text, messages_of, text_of
from rl_envs._data.columns import OPTIONS_NAMES, Columns, column_key
from rl_envs._data.layouts import Row
from rl_envs._data.options import LETTERS

LEADING_LETTER = re.compile(r"^\(?[A-Z][.):]\s+")  # "A. ", "A) ", "A: " or "(A) "


def accepted_answers(row: Row, columns: Columns) -> tuple[list[Message], list[str]]:
    """Returns the prompt and its right answers."""
    prompt = row.messages
    cell = row.answer
    if cell is None and prompt[-1]["role"] == "assistant":  # the chat's last message is the answer
        cell = prompt[-1]["content"]
        prompt = prompt[:-1]
    if not prompt:
        raise ValueError("no prompt comes before the assistant's message")

    if not columns.checks_answers:  # the answer is only shown, so it may be anything
        return prompt, [str(cell)] if cell not in (None, "") else []
    if columns.json_answers:
        return prompt, _json_answers(cell, row)

    unpacked = _unpack(cell, row, is_named=bool(columns.answer))
    values = unpacked if isinstance(unpacked, list) else [unpacked]
    if any(isinstance(value, dict | list) for value in values):
        raise ValueError(
            "the answer must be a text, a number, or a list of those. "
            f'For a nested field, set answer_column = "{row.answer_column}.FIELD". '
            "For a whole object, set rewards = { json = 1 }"
        )
    texts = [text_of(value).strip() for value in values]
    answers = [text for text in texts if text]

    if len(row.options) > 1:
        _refuse_indices(values, row)
        answers = _multiple_choice_answers(answers, row)
    return prompt, list(dict.fromkeys(answers))


def is_an_object(cell: Any) -> bool:
    """Tells whether an answer is a nested object, and not SQuAD's way to list texts."""
    return isinstance(cell, dict) and not isinstance(cell.get("text"), list)


def _json_answers(cell: Any, row: Row) -> list[str]:
    """Returns each right answer as JSON. The reward refuses one that is no object."""
    values = [cell]
    if WRITTEN_CHAT.match(text_of(cell)):
        values = [messages_of(cell, "assistant")[-1]["content"]]
    elif row.answer_column == "answers" and isinstance(cell, list):
        values = cell
    return [text for text in map(json_text, values) if text]


def _unpack(cell: Any, row: Row, is_named: bool) -> Any:
    """Returns the one right answer that a cell holds, or a list of them."""
    if isinstance(cell, dict) and not is_an_object(cell):  # as in SQuAD
        return cell["text"]

    # In a column that the user has named, a text is the answer as it stands, even if it looks like a chat.
    may_be_chat = isinstance(cell, list) or (isinstance(cell, str) and not is_named)
    if may_be_chat and is_chat(cell):
        return messages_of(cell, "assistant")[-1]["content"]

    if row.answer_column == "answers":
        return as_list(cell) if row.all_text else cell
    if row.all_text and not is_named and isinstance(as_list(cell), list):
        raise _ambiguous_list(row)
    if _is_a_sequence_of_numbers(cell):
        if not is_named:
            raise _ambiguous_list(row)
        return text_of(cell)
    return cell


def _is_a_sequence_of_numbers(cell: object) -> bool:
    """Recognises a list such as the result of sorting. Several different numbers are seldom all right."""
    return isinstance(cell, list) and all(type(item) in (int, float) for item in cell) and len(set(cell)) > 1


def _refuse_indices(values: list[Any], row: Row) -> None:
    """Raises for an integer that may be an index into a list of options, unless it is a label of the table's."""
    if not any(column_key(column) in OPTIONS_NAMES for column in row.cells):
        return
    for value in values:
        may_be_index = type(value) is int and 0 <= value <= len(row.options)
        if may_be_index and str(value) not in _letters_by_label(row):
            raise _ambiguous_index(value)


def _letters_by_label(row: Row) -> dict[str, str]:
    """Maps the table's own labels, such as "1" and "2", to the letters that the prompt shows."""
    return dict(zip(row.option_labels, LETTERS, strict=False))


def _multiple_choice_answers(answers: list[str], row: Row) -> list[str]:
    letters_by_label = _letters_by_label(row)
    spellings = []
    for answer in answers:
        spellings += _spellings_of_option(letters_by_label.get(answer, answer), row.options)
    return spellings


def _spellings_of_option(answer: str, options: list[str]) -> list[str]:
    """Returns the ways in which a person may give the right option: by its letter, by its text, or by both."""
    texts = [LEADING_LETTER.sub("", option) for option in options]
    texts_by_letter = dict(zip(LETTERS, texts, strict=False))
    letter = _letter_of(answer, texts_by_letter)
    if letter is None:
        if answer.isdecimal() and int(answer) <= len(options):
            raise _ambiguous_index(answer)
        return [answer]

    text = texts_by_letter[letter]
    spellings = [letter]
    if text.upper() not in texts_by_letter:  # an option that is itself a letter would be ambiguous
        spellings.append(text)
    spellings += [f"{letter}. {text}", f"{letter}) {text}", f"{letter}: {text}", f"({letter}) {text}"]
    spellings += [f"({letter})", f"{letter})"]
    return spellings


def _letter_of(answer: str, texts_by_letter: dict[str, str]) -> str | None:
    """Returns the letter of the option that the table's answer names, or None if it names none."""
    bare_answer = answer.strip("().").upper()
    if bare_answer in texts_by_letter:
        return bare_answer
    for letter, text in texts_by_letter.items():
        if answer.casefold() in (text.casefold(), f"{letter}. {text}".casefold()):
            return letter
    return None


def _ambiguous_list(row: Row) -> ValueError:
    return ValueError(
        f'the answer {text_of(row.answer)[:60]} is a list. If each item is right, name the column "answers". '
        f'If the model must write the list, set answer_column = "{row.answer_column}"'
    )


def _ambiguous_index(answer: int | str) -> ValueError:
    return ValueError(f"the answer {answer} may count the options from 0 or from 1. Write its letter or text")
