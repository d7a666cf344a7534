"""This module decides which number a reply gives as its answer.

If the reply states an answer, that decides. Otherwise the answer is taken from its last sentence that has a number.
A reply that offers several numbers, or leaves a calculation to the reader, has given none.
"""

import re
from fractions import Fraction
from itertools import pairwise

from rl_envs._grading.notation import plain_notation
from rl_envs._grading.numerals import NUMERAL, Numeral, are_alternatives, find_numerals, number_word, value_of
from rl_envs._grading.statements import (
    MAX_REPLY_CHARACTERS,
    OR,
    SENTENCE_END,
    SeveralGuesses,
    Statement,
    final_answer,
)

UNREADABLE = "unreadable"  # this stands for an answer that is stated, but is no single number

ENDS_IN_A_RESULT = re.compile(r"=[^=]*\d[^=]*$")  # a digit follows the last equals sign
GUESSES_BEFORE_RESULT = re.compile(rf"\d.*{OR}.*\d.*=")  # "17 or 9 * 2 = 18"
# Only this may stand between the marker of a statement and its number.
LEAD_IN = re.compile(
    r"""
    \W*
    (?:
        (?: about | approximately | exactly | therefore | thus | then | either
            | \w        # a variable, as in "x = 18"
        ) \W+
    )*
    """,
    re.VERBOSE | re.IGNORECASE,
)
# These two find a quantity in two units, such as "2 hours and 30 minutes".
FIRST_UNIT = re.compile(r" [a-z]+,?(?: and)? ")
SMALLER_UNIT = re.compile(r" (?:hour|minute|second|cent|inch|ounce)")
# A line that starts so comes after the answer.
AFTERWORD = re.compile(r"^\W*(?:check|verification|verify|note|to check|to verify)\b", re.IGNORECASE | re.MULTILINE)
BECAUSE = re.compile(r"\bbecause\b")


def final_number(reply: str, cut_off: bool = False, question: str = "") -> Fraction | None:
    """Returns the number in the reply's stated answer, or else the one that it ends with, unless it was cut off."""
    try:
        stated = final_answer(reply, lambda statement: _stated_number(statement, cut_off, question))
        if stated == UNREADABLE:
            return None
        if stated is not None:
            return stated

        text = plain_notation(reply[-MAX_REPLY_CHARACTERS:]).strip()
        text = _without_explanation(text)
        if cut_off and not _is_only_a_number(text):
            return None
        return _closing_number(text, question)
    except SeveralGuesses:
        return None


def plain_number(text: str) -> Fraction | None:
    """Returns the value of a text that is one number and nothing else."""
    match = NUMERAL.fullmatch(plain_notation(text).strip().removesuffix("%"))
    return value_of(match, question="") if match else None


def _stated_number(statement: Statement, cut_off: bool, question: str) -> Fraction | str | None:
    """Returns the statement's number; UNREADABLE if it answers with something else; None if it is no answer at all."""
    text = plain_notation(statement.text)
    result = text
    if ENDS_IN_A_RESULT.search(text):
        _, _, result = text.rpartition("=")
    is_enclosed = statement.kind in ("box", "tag")

    numerals = find_numerals(result, question)
    if not numerals:
        value = number_word(result)
        return UNREADABLE if value is None and is_enclosed else value

    if not is_enclosed:
        ends_the_reply = statement.is_last_line and not cut_off
        first_in_text = find_numerals(text, question)[0]
        if not LEAD_IN.fullmatch(text[: first_in_text.start]):  # a sentence, as in "#### She has 18 eggs"
            return _closing_number(text, question) if ends_the_reply else None
        if statement.kind == "phrase" and result != text and not ends_the_reply:  # "Answer: 16 - 3 = 13. Then..."
            return None

    first = numerals[0]
    if first.value is None or GUESSES_BEFORE_RESULT.search(text):
        return UNREADABLE
    if statement.kind == "box" and (result.startswith("!", first.end) or "|" in result):  # a formula: 5! or |-3|
        return UNREADABLE
    if len(numerals) > 1:
        second = numerals[1]
        if are_alternatives(result, first, second) or _is_in_two_units(result, first, second):
            return UNREADABLE
    return first.value


def _is_in_two_units(text: str, first: Numeral, second: Numeral) -> bool:
    between = text[first.end : second.start]
    return bool(FIRST_UNIT.fullmatch(between) and SMALLER_UNIT.match(text, second.end))


def _without_explanation(text: str) -> str:
    """Returns the first paragraph if that is only a number, which the rest explains. Otherwise it returns all."""
    first_paragraph, _, rest = text.partition("\n\n")
    is_explanation = rest[:1].isalpha() and not re.match(OR, rest, re.IGNORECASE)
    if is_explanation and _is_only_a_number(first_paragraph):
        return first_paragraph
    return text


def _is_only_a_number(text: str) -> bool:
    return bool(NUMERAL.fullmatch(text.strip("=. ")))


def _closing_number(text: str, question: str) -> Fraction | None:
    """Returns the answer in the last sentence that has a number. Raises SeveralGuesses."""
    numerals = find_numerals(text, question)
    if not numerals:
        return number_word(text)
    numerals = _before_afterword(text, numerals)

    sentence_start = _start_of_sentence(text, numerals[-1].start)
    candidates = [numeral for numeral in numerals if numeral.start >= sentence_start]
    candidates = _before_because(text, candidates)
    candidates = _outside_brackets(text, sentence_start, candidates)

    equals_sign = text.rfind("=", sentence_start, candidates[-1].start)
    if equals_sign >= 0:
        chosen = next(numeral for numeral in candidates if numeral.start > equals_sign)
    else:
        chosen = _last_not_in_question(candidates, question)

    index = numerals.index(chosen)
    with_neighbours = numerals[max(index - 1, 0) : index + 2]
    if any(are_alternatives(text, earlier, later) for earlier, later in pairwise(with_neighbours)):
        raise SeveralGuesses
    return chosen.value


def _before_afterword(text: str, numerals: list[Numeral]) -> list[Numeral]:
    """Drops the numbers of a check or a note that follows the first number."""
    afterword = AFTERWORD.search(text, numerals[0].end)
    if not afterword:
        return numerals
    return [numeral for numeral in numerals if numeral.start < afterword.start()]


def _start_of_sentence(text: str, position: int) -> int:
    return max((match.end() for match in SENTENCE_END.finditer(text, 0, position)), default=0)


def _before_because(text: str, numerals: list[Numeral]) -> list[Numeral]:
    """Keeps the claim and drops its reason, as in "He can skip 4 classes because 10 - 4 = 6"."""
    offset = numerals[0].end
    rest_of_line, _, _ = text[offset:].partition("\n")
    because = BECAUSE.search(rest_of_line)
    if not because:
        return numerals
    return [numeral for numeral in numerals if numeral.start < offset + because.start()]


def _outside_brackets(text: str, sentence_start: int, numerals: list[Numeral]) -> list[Numeral]:
    """Drops the numbers in brackets, as in "90 minutes (1.5 hours)", unless there are no others."""
    outside = []
    for numeral in numerals:
        opened = text.count("(", sentence_start, numeral.start)
        closed = text.count(")", sentence_start, numeral.start)
        if opened <= closed:
            outside.append(numeral)
    return outside or numerals


def _last_not_in_question(numerals: list[Numeral], question: str) -> Numeral:
    """Passes over the numbers that only repeat the question, unless all of them do."""
    question_values = {numeral.value for numeral in find_numerals(plain_notation(question), question="")}
    new_numerals = [numeral for numeral in numerals if numeral.value not in question_values]
    return new_numerals[-1] if new_numerals else numerals[-1]
