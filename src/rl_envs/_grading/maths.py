"""This module compares mathematical answers, such as 3\\sqrt{2} or (1, 2], with the help of math-verify."""

import re
from dataclasses import replace
from typing import Any

from rl_envs._grading.numbers import final_number, plain_number
from rl_envs._grading.statements import OR, SeveralGuesses, Statement, final_answer

MAX_ANSWER_CHARACTERS = 1000

FORMULA = re.compile(
    r"""
    \$\$? ([^$]+) \$        # between dollar signs
    | \\\( (.+?) \\\)       # between \( and \)
    | \\\[ (.+?) \\\]       # between \[ and \]
    """,
    re.VERBOSE | re.DOTALL,
)
BETWEEN_ALTERNATIVES = re.compile(rf"\W*({OR}|,)\W*")
ENDS_IN_DENIAL = re.compile(r"(?:\bnot|n't) $")
PROSE_WORD = re.compile(
    r"""
    (?<![\\a-zA-Z{])        # not in a LaTeX command, nor its argument
    (?!sqrt)
    [a-zA-Z]{3,}
    """,
    re.VERBOSE,
)
POSSIBLE_UNIT = re.compile(
    r"""
    \\(?:text|mathrm|mbox)
    | (?<![\\a-zA-Z]) [a-zA-Z]{2}       # two letters that are no LaTeX command
    """,
    re.VERBOSE,
)


def is_right(reply: str, answer: str, cut_off: bool) -> bool:
    """Tells whether the reply's answer equals the right one.

    It must run on the main thread, where math-verify's time limit of 5 seconds works.
    """
    from math_verify import verify  # late: SymPy is slow to import

    try:
        formula = final_answer(reply, _stated_formula)
        if _is_same_number(reply, formula, answer, cut_off):
            return True
        if not formula and not cut_off:
            formula = _closing_formula(reply)
    except SeveralGuesses:
        return False
    if not formula or len(formula) > MAX_ANSWER_CHARACTERS:
        return False
    return verify(_parse(answer), _parse(formula))


def _is_same_number(reply: str, stated_formula: str | None, answer: str, cut_off: bool) -> bool:
    """Compares as the `numeric` reward does, if the answer is a number and the reply states no other kind of thing."""
    right_number = plain_number(answer)
    if right_number is None:
        return False
    if stated_formula and plain_number(stated_formula) is None and "=" not in stated_formula:
        return False
    return final_number(reply, cut_off) == right_number


def _stated_formula(statement: Statement) -> str | None:
    if statement.kind == "box":
        return statement.text
    return _closing_formula(statement.text.rstrip(".")) or None


def _closing_formula(text: str) -> str:
    """Returns the last formula of a text, or all of a text that has no words. Raises SeveralGuesses."""
    formulas = list(FORMULA.finditer(text))
    if not formulas:
        return "" if PROSE_WORD.search(text) else text.strip(" *.\n")

    last = formulas[-1]
    if len(formulas) > 1:
        between = text[formulas[-2].end() : last.start()].strip("$")
        if BETWEEN_ALTERNATIVES.fullmatch(between):
            raise SeveralGuesses
    if ENDS_IN_DENIAL.search(text[: last.start()]):
        raise SeveralGuesses
    return next(contents for contents in last.groups() if contents)


def _parse(formula: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    # Units are dropped only where there is a word, since math-verify would take the t of 2t for tonnes.
    drops_units = bool(POSSIBLE_UNIT.search(formula))
    defaults = LatexExtractionConfig(boxed_match_priority=0)
    normalization = replace(defaults.normalization_config, units=drops_units)
    config = replace(defaults, normalization_config=normalization)
    bare_formula = formula.strip().strip("$")
    return parse(f"\\boxed{{{bare_formula}}}", [config])
