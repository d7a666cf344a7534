"""Compares mathematical answers, such as 3\\sqrt{2} or (1, 2], with math-verify."""

import re
from dataclasses import replace
from typing import Any

from rl_envs._grading.numbers import final_number, plain_number
from rl_envs._grading.statements import OR, Guesses, Statement, final_answer

MAX_CHARACTERS = 1000  # of an answer
FORMULA = re.compile(r"\$\$?([^$]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)


def is_right(reply: str, answer: str, cut_off: bool) -> bool:
    """It must run on the main thread, where math-verify's time limit of 5 seconds works."""
    from math_verify import verify  # late: SymPy is slow to import

    try:
        given, number = final_answer(reply, _formula), plain_number(answer)
        is_a_formula = given and plain_number(given) is None and "=" not in given
        if number is not None and not is_a_formula and final_number(reply, cut_off) == number:
            return True
        given = given or ("" if cut_off else _closing_formula(reply))
    except Guesses:
        return False
    return bool(given) and len(given) <= MAX_CHARACTERS and verify(_parsed(answer), _parsed(given))


def _formula(statement: Statement) -> str | None:
    if statement.kind == "box":
        return statement.text
    return _closing_formula(statement.text.rstrip(".")) or None


def _closing_formula(text: str) -> str:
    """The last formula of a text, or all of a text that has no words."""
    found = list(FORMULA.finditer(text))
    if len(found) > 1 and re.fullmatch(rf"\W*({OR}|,)\W*", text[found[-2].end() : found[-1].start()].strip("$")):
        raise Guesses
    if found and re.search(r"(?:\bnot|n't) $", text[: found[-1].start()]):
        raise Guesses
    if found:
        return next(filter(None, found[-1].groups()))
    return "" if re.search(r"(?<![\\a-zA-Z{])(?!sqrt)[a-zA-Z]{3,}", text) else text.strip(" *.\n")


def _parsed(formula: str) -> Any:
    """Units are dropped only where there is a word, since math-verify would take the t of 2t for tonnes."""
    from math_verify import LatexExtractionConfig, parse

    usual = LatexExtractionConfig(boxed_match_priority=0)
    has_a_word = bool(re.search(r"\\(?:text|mathrm|mbox)|(?<![\\a-zA-Z])[a-zA-Z]{2}", formula))
    config = replace(usual, normalization_config=replace(usual.normalization_config, units=has_a_word))
    return parse(f"\\boxed{{{formula.strip().strip('$')}}}", [config])
