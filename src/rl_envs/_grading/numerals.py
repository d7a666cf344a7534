"""This module finds the numbers in a text that is in plain notation, and works out their values.

A number that is a part of a calculation, a bound or a denial is found too, but has no value. So a calculation that
is left to the reader never passes for an answer.
"""

import re
from dataclasses import dataclass
from fractions import Fraction

from rl_envs._grading.statements import OR

MAX_NUMERAL_CHARACTERS = 100
CONTEXT_CHARACTERS = 12  # this much of the text before a number can show that it does not stand alone
SCALES = {"dozen": 12, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
NUMBER_WORDS = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty"
).split()

NUMERAL = re.compile(
    r"""
    (?P<sign> (?<![\w)}%-]) - )?                    # a hyphen after an operand is no sign
    (?<![\d.])
    (?: (?P<whole_part>\d+) [ ] (?=\d{1,2}/\d) )?   # the 2 of "2 1/2"
    (?P<digits>
        (?:
            \d{1,3} (?: (?:,\d{3})+ | (?:[ ]\d{3})+ ) (?!\d)    # 1,200 or 1 200
            | \d+
            | (?=\.\d)                              # .5
        )
        (?:\.\d+)?
    )
    (?: [eE] (?P<exponent> [-+]?\d{1,3} ) (?!\d) )?
    (?: / (?P<divisor> \d+(?:\.\d+)? ) )?
    (?: [ ] (?P<scale> SCALE ) \b )?                # "1.5 million"
    """.replace("SCALE", "|".join(SCALES)),
    re.VERBOSE,
)

# These two are parts of the verbose patterns below, in which {{ and }} stand for braces.
# A colon counts as an operator only between digits, so those patterns exclude it here and have a case for it.
OPERATOR = r"[-+*/^:\u00d7÷·] | \\(?:times|cdot|div|pm)\b | x(?=[ ])"
FUNCTION = r"\\(?:sqrt|ln|log|sin|cos|tan|exp) (?![a-z])"

NOT_ALONE_BEFORE = re.compile(
    rf"""
    (?:
        [\d)}}%] [ ]? (?:{OPERATOR}) (?<!:) [ ]? [({{]?     # an operand and an operator: "3 + "
        | \d:                                               # a ratio or a time: "3:"
        | [\^_√] \{{?                                       # an exponent, an index or a root
        | (?: {FUNCTION} | \\[dt]?frac ) [{{(]?
        | \}}\{{                                            # the numerator of a fraction has ended
        | (?: \b[a-z] | \\pi ) [ ]? [+*]                    # a variable and an operator: "x + "
        | (?: \b[a-z] | \\pi ) [ ] -
        | [a-z] [ ]? (?: [<>≤≥≠] | \\[lgn]eq? ) (?<!answer>)    # a bound: "x > "
        | \bnot | n't                                       # a denial
    )
    [ ]? $
    """,
    re.VERBOSE,
)
NOT_ALONE_AFTER = re.compile(
    rf"""
    %? [ ]? (?:{OPERATOR}) (?<!:) [ ]? [({{\\]? -? \d       # an operator and an operand: " + 3"
    | :\d                                                   # a ratio or a time: ":30"
    | [\^²³]                                                # a power
    | [ ]? (?: {FUNCTION} | \\pi | √ | π )                  # a factor: "\sqrt"
    | \}}\{{                                                # the denominator of a fraction follows
    | [abeiknxyz]\b                                         # a variable: the x of "2x"
    | [ ]? [-+*] [ ]? (?: \\[a-z] | [a-z]\b )               # an operator and a variable: " + x"
    """,
    re.VERBOSE,
)
BEFORE_RESTATEMENT = re.compile(r",? (?:or )?\(?")  # in "0.75, or 75%" and "0.75 (75%)"
BETWEEN_GUESSES = re.compile(
    rf"""
    (?: [ ,;/] | \b(?:and|to)\b )+                          # "17, 18" or "17 to 18"
    | [^.\n\d]{{0,25}} {OR} [^.\n\d]{{0,12}}                # "17 eggs, or maybe 18"
    | \W+ (?:it[ ]|that[ ])? (?:{OR}|could|might) [a-z ]{{0,12}}    # "17. It could be 18"
    """,
    re.VERBOSE | re.IGNORECASE,
)
BETWEEN_LIST_ITEMS = re.compile(r"[\s*•,-]*\n[\s*•-]*")  # a new line, with any bullet


@dataclass(frozen=True)
class Numeral:
    """A numeral is one number as it stands in a text."""

    value: Fraction | None  # None: it does not stand alone, or it has no value, like 1/0
    start: int
    end: int


def find_numerals(text: str, question: str) -> list[Numeral]:
    """Returns the text's numbers in order, except a percentage that only restates the number before it."""
    numerals: list[Numeral] = []
    for match in NUMERAL.finditer(text):
        start, end = match.span()
        value = value_of(match, question) if _stands_alone(text, start, end) else None
        numeral = Numeral(value, start, end)
        if not numerals or not _restates_as_percentage(text, numerals[-1], numeral):
            numerals.append(numeral)
    return numerals


def value_of(match: re.Match[str], question: str) -> Fraction | None:
    """Returns the exact value of a match of NUMERAL, or None if it is too long or divides by zero."""
    if len(match.group()) > MAX_NUMERAL_CHARACTERS:
        return None
    divisor = Fraction(match["divisor"] or 1)
    if divisor == 0:
        return None
    digits = match["digits"].replace(",", "").replace(" ", "")
    exponent = int(match["exponent"] or 0)
    value = Fraction("0" + digits) * Fraction(10) ** exponent / divisor
    value += int(match["whole_part"] or 0)
    scale = match["scale"]
    if scale and scale not in question:  # "How many million?" is answered in millions
        value *= SCALES[scale]
    return -value if match["sign"] else value


def number_word(text: str) -> Fraction | None:
    """Returns the value of a text that is one word from "zero" to "twenty"."""
    word = text.strip(" .").casefold()
    return Fraction(NUMBER_WORDS.index(word)) if word in NUMBER_WORDS else None


def are_alternatives(text: str, earlier: Numeral, later: Numeral) -> bool:
    """Tells whether two numbers are offered as guesses: side by side, or each on a line of its own."""
    if earlier.value == later.value:
        return False
    between = text[earlier.end : later.start]
    if BETWEEN_LIST_ITEMS.fullmatch(between):
        _, _, rest_of_earlier_line = text[: earlier.start].rpartition("\n")
        rest_of_later_line, _, _ = text[later.end :].partition("\n")
        return not re.search(r"\w", rest_of_earlier_line + rest_of_later_line)
    return bool(BETWEEN_GUESSES.fullmatch(between))


def _stands_alone(text: str, start: int, end: int) -> bool:
    before = text[max(start - CONTEXT_CHARACTERS, 0) : start]
    return not NOT_ALONE_BEFORE.search(before) and not NOT_ALONE_AFTER.match(text, end)


def _restates_as_percentage(text: str, earlier: Numeral, later: Numeral) -> bool:
    if not later.value or not text.startswith("%", later.end):
        return False
    between = text[earlier.end : later.start]
    return earlier.value == later.value / 100 and bool(BEFORE_RESTATEMENT.fullmatch(between))
