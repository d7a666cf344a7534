"""Reads which answers a row accepts."""

import re
import string

from rl_envs._data.cells import Message, as_list, is_chat, messages_of, text_of
from rl_envs._data.columns import column_key
from rl_envs._data.layouts import OPTIONS, Row


def accepted_answers(row: Row, is_named: bool) -> tuple[list[Message], list[str]]:
    """Returns the prompt and its right answers. `is_named` says whether the user has named the answer's column."""
    messages, value = row.messages, row.answer
    if value is None and messages[-1]["role"] == "assistant":
        messages, value = messages[:-1], messages[-1]["content"]
    if not messages:
        raise ValueError("no prompt comes before the assistant's message")
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # as in SQuAD
        value = value["text"]
    elif isinstance(value, list | str) and is_chat(value) and not (isinstance(value, str) and is_named):
        value = messages_of(value, "assistant")[-1]["content"]
    elif row.all_text and row.answer_column == "answers":
        value = as_list(value)
    elif row.all_text and not is_named and isinstance(as_list(value), list):
        raise _ambiguous_list(row)
    elif _is_a_row_of_numbers(value) and row.answer_column != "answers":
        if not is_named:
            raise _ambiguous_list(row)
        value = text_of(value)
    values = value if isinstance(value, list) else [value]
    if any(isinstance(each, dict | list) for each in values):
        raise ValueError(
            "the answer must be a text, a number, or a list of those. "
            f'For a nested field, set answer_column = "{row.answer_column}.FIELD"'
        )
    answers = [text for text in (text_of(each).strip() for each in values) if text]
    if len(row.options) > 1:
        letters = dict(zip(row.option_labels, string.ascii_uppercase, strict=False))
        is_listed = any(column_key(name) in OPTIONS[0] for name in row.columns)
        for index in (each for each in values if type(each) is int and 0 <= each <= len(row.options)):
            if is_listed and str(index) not in letters:
                raise ValueError(f"the answer {index} may count the options from 0 or from 1. Write its letter or text")
        answers = [form for answer in answers for form in _forms_of_option(letters.get(answer, answer), row.options)]
    return messages, list(dict.fromkeys(answers))


def _is_a_row_of_numbers(value: object) -> bool:
    """Such as the result of sorting. Several different numbers are seldom all right."""
    return isinstance(value, list) and all(type(each) in (int, float) for each in value) and len(set(value)) > 1


def _ambiguous_list(row: Row) -> ValueError:
    return ValueError(
        f'the answer {text_of(row.answer)[:60]} is a list. If each item is right, name the column "answers". '
        f'If the model must write the list, set answer_column = "{row.answer_column}"'
    )


def _forms_of_option(answer: str, options: list[str]) -> list[str]:
    """A person may give an option by its letter, by its text, or by both."""
    texts = [re.sub(r"^\(?[A-Z][.):]\s+", "", each) for each in options]
    lettered = dict(zip(string.ascii_uppercase, texts, strict=False))
    letter = answer.strip("().").upper()
    if letter not in lettered:
        matches = (
            key for key, text in lettered.items() if answer.casefold() in (text.casefold(), f"{key}. {text}".casefold())
        )
        letter = next(matches, "")
    if not letter:
        if answer.isdecimal() and int(answer) <= len(options):
            raise ValueError(f"the answer {answer} may count the options from 0 or from 1. Write its letter or text")
        return [answer]
    text = lettered[letter]
    alone = [] if text.upper() in lettered else [text]  # an option that is itself a letter would be ambiguous
    return [
        letter,
        *alone,
        f"{letter}. {text}",
        f"{letter}) {text}",
        f"{letter}: {text}",
        f"({letter}) {text}",
        f"({letter})",
        f"{letter})",
    ]
