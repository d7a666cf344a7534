"""This module reads the options of a multiple-choice question, and writes them into its prompt.

A table has them either in one column, such as `choices`, or in one column each, such as A, B and C.
"""

import re
import string
from typing import Any

from rl_envs._data.cells import as_list, text_of
from rl_envs._data.columns import OPTIONS_NAMES, SHORT_ANSWER_NAMES, Cell, Cells

LETTERS = string.ascii_uppercase


def take_options(cells: Cells, hint: str) -> list[str]:
    """Returns the texts of a record's options, if it has any, and marks their columns as used."""
    listed = cells.take([OPTIONS_NAMES], hint).value
    options = [text_of(cells.take([[name]]).value).strip() for name in option_columns(cells)]
    if listed is not None:
        return option_texts(listed)
    while options and not options[-1]:  # this question has fewer options than others
        options.pop()
    return options


def option_columns(cells: Cells) -> list[str]:
    """Returns the names of the columns that hold one option each, such as A, B and C, or option_a and option_b."""
    for prefix in ("", "option_", "choice_"):
        lettered = _lettered_cells(cells, prefix)
        if len(lettered) < 2:
            continue
        # A small a and b may be operands, unless the answer is a letter.
        if prefix or lettered[0].column.isupper() or _answer_is_a_letter(cells):
            return [cell.name for cell in lettered]
        return []
    return []


def option_texts(value: Any) -> list[str]:
    """Returns the texts of the options that one cell holds."""
    value = as_list(value)
    if isinstance(value, dict) and "text" in value:  # {"text": [...], "label": [...]}
        value = value["text"]
    elif isinstance(value, dict):  # {"A": ..., "B": ...}
        value = [option for _, option in sorted(value.items()) if option is not None]

    if not isinstance(value, list):
        text = text_of(value).strip()
        return [text] if text else []
    texts = []
    for option in value:
        if isinstance(option, dict):  # {"text": ..., "label": ...}
            option = option.get("text", option)
        texts.append(text_of(option).strip())
    return texts


def option_labels(cells: Cells) -> list[str]:
    """Returns the labels that the table itself gives the options, such as "1" and "2", if it gives any."""
    matches = cells.matches(OPTIONS_NAMES)
    value = matches[0].value if matches else None
    labels: list[Any] = []
    if isinstance(value, dict) and "text" in value:
        labels = value.get("label") or []
    elif isinstance(value, dict):
        labels = sorted(label for label, option in value.items() if option is not None)
    elif isinstance(value, list):
        labels = [option.get("label") for option in value if isinstance(option, dict)]
    return [text_of(label) for label in labels]


def format_options(options: list[str]) -> str:
    """Returns a line for each option, after its letter. A single text, or options that have letters, get none."""
    if not 1 < len(options) <= len(LETTERS):
        return "\n".join(options)
    lettered = list(zip(LETTERS, options, strict=False))
    if all(_starts_with_letter(option, letter) for letter, option in lettered):
        return "\n".join(options)
    return "\n".join(f"{letter}. {option}" for letter, option in lettered)


def _starts_with_letter(option: str, letter: str) -> bool:
    """Tells whether the option starts as "A. ", "A) ", "A: " or "(A) " does."""
    return bool(re.match(rf"\(?{letter}[.):]\s", option))


def _lettered_cells(cells: Cells, prefix: str) -> list[Cell]:
    """Returns the cells named PREFIXa, PREFIXb and so on, up to the first letter that is missing."""
    lettered = []
    for letter in string.ascii_lowercase:
        matches = cells.matches([prefix + letter])
        if not matches:
            break
        lettered.append(matches[0])
    return lettered


def _answer_is_a_letter(cells: Cells) -> bool:
    answers = [text_of(cell.value).strip() for cell in cells.matches(SHORT_ANSWER_NAMES)]
    return any(len(answer) == 1 and answer.isalpha() for answer in answers)
