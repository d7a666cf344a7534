"""Reads the number that a reply gives as its answer. A calculation that is left to the reader is no number."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

from rl_envs._grading.statements import MAX_CHARACTERS, OR, SENTENCE_END, Guesses, Statement, final_answer

MAX_DIGITS = 100
SCALES = {"dozen": 12, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
WORDS = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty"
).split()
REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}", r" \1 "),
        (r"\{,\}", ","),
        (r"(?<=\d)(?:\\[,; ]|[\u00a0\u2009\u202f])(?=\d{3})", " "),
        (r"\\[,;! ]|\\[()\[\]]|\\(?:left|right)\b|\\?[$€£¥₹]|`|__", ""),
        (r"(?<!\d)\*\*(-?\d[\d,.]*%?)\*\*(?!\d)", r"= \1"),  # a number in bold is given as the result
        (r"(?<!\d)\*\*|\*\*(?!\d)", ""),
        (r"[\u2212\u2012\u2013\uff0d]", "-"),
        (r"(?<=[a-zA-Z])( ?\^\{?[23]\}?|[²³])(?!\d)|\^\{?\\circ\}?", ""),  # of a unit
        (r"(?<![\w}])(-?)(\d+) ?\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1\2 \3/\4"),
        (r"\\[dt]?frac ?\{(-?[\d.]+)\}\{([\d.]+)\}", r"\1/\2"),
        (r"\\[dt]?frac ?(\d)(\d)", r"\1/\2"),
        (r"(?<=\d) ?(?:\\times|\\cdot|[x\u00d7*]) ?10\^\{?(-?\d+)\}?", r"e\1"),
        (r"\\approx|≈", "="),
        (r"(?<!\d )\b(?:is|be|of) (?:minus|negative) (?=\d)", "is -"),
        (r"^(?:minus|negative) (?=\d)", "-"),
        (r"(?<=[a-z]) \([\d .,+*/x-]+\)(?=\.?\s*$)", ""),  # the working, after the claim
    ]
]
NUMBER = re.compile(
    r"(?P<sign>(?<![\w)}%-])-)?(?<![\d.])"
    r"(?:(?P<mixed>\d+) (?=\d{1,2}/\d))?"
    r"(?P<digits>(?:\d{1,3}(?:(?:,\d{3})+|(?: \d{3})+)(?!\d)|\d+|(?=\.\d))(?:\.\d+)?)"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3})(?!\d))?(?:/(?P<divisor>\d+(?:\.\d+)?))?"
    rf"(?: (?P<scale>{'|'.join(SCALES)})\b)?"
)
OPERATOR = r"[-+*/^:\u00d7÷·]|\\(?:times|cdot|div|pm)\b|x(?= )"
FUNCTION = r"\\(?:sqrt|ln|log|sin|cos|tan|exp)(?![a-z])"
# What, just before or after a number, shows that it is not given as the answer: a calculation, a bound or a denial.
NOT_ALONE_BEFORE = re.compile(
    rf"(?:[\d)}}%] ?(?:{OPERATOR})(?<!:) ?[({{]?|\d:|[\^_√]\{{?|(?:{FUNCTION}|\\[dt]?frac)[{{(]?|\}}\{{"
    r"|(?:\b[a-z]|\\pi) ?[+*]|(?:\b[a-z]|\\pi) -|[a-z] ?(?:[<>≤≥≠]|\\[lgn]eq?)(?<!answer>)|\bnot|n't) ?$"
)
NOT_ALONE_AFTER = re.compile(
    rf"%? ?(?:{OPERATOR})(?<!:) ?[({{\\]?-?\d|:\d|[\^²³]| ?(?:{FUNCTION}|\\pi|√|π)|\}}\{{"
    r"|[abeiknxyz]\b| ?[-+*] ?(?:\\[a-z]|[a-z]\b)"
)
LISTED = re.compile(  # what stands between two guesses
    rf"(?:[ ,;/]|\b(?:and|to)\b)+|[^.\n\d]{{0,25}}{OR}[^.\n\d]{{0,12}}"
    rf"|\W+(?:it |that )?(?:{OR}|could|might)[a-z ]{{0,12}}",
    re.IGNORECASE,
)
AFTERWORD = re.compile(r"^\W*(?:check|verification|verify|note|to check|to verify)\b", re.IGNORECASE | re.MULTILINE)
LEAD_IN = re.compile(r"\W*(?:(?:about|approximately|exactly|therefore|thus|then|either|\w)\W+)*", re.IGNORECASE)
UNREADABLE = "unreadable"  # an answer that is stated, but is no single number


@dataclass(frozen=True)
class _Number:
    value: Fraction | None  # None: it is a part of a calculation, or has no value
    start: int
    end: int


def final_number(reply: str, cut_off: bool = False, question: str = "") -> Fraction | None:
    """The number in the reply's stated answer, or else the one that it ends with, unless it was cut off."""
    try:
        stated = final_answer(reply, lambda statement: _stated_number(statement, cut_off, question))
        if stated is not None:
            return None if stated == UNREADABLE else stated
        text = _plain(reply[-MAX_CHARACTERS:]).strip()
        first_line, blank_line, explanation = text.partition("\n\n")
        if blank_line and explanation[:1].isalpha() and not re.match(OR, explanation, re.IGNORECASE):
            text = first_line if NUMBER.fullmatch(first_line.strip("=. ")) else text
        if cut_off and not NUMBER.fullmatch(text.strip("=. ")):
            return None
        return _closing_number(text, question)
    except Guesses:
        return None


def plain_number(text: str) -> Fraction | None:
    """The value of a text that is one number and nothing else."""
    text = _plain(text).strip().removesuffix("%")
    return _value(found, "") if (found := NUMBER.fullmatch(text)) else None


def _stated_number(statement: Statement, cut_off: bool, question: str) -> Fraction | str | None:
    """Returns the statement's number; UNREADABLE if it answers with something else; None if it is no answer at all."""
    whole = _plain(statement.text)
    result = whole.rpartition("=")[2] if re.search(r"=[^=]*\d[^=]*$", whole) else whole
    numbers, is_enclosed = _numbers(result, question), statement.kind in ("box", "tag")
    if not numbers:
        word = _number_word(result)
        return UNREADABLE if word is None and is_enclosed else word
    if not is_enclosed:
        ends_the_reply = statement.is_last_line and not cut_off
        if not LEAD_IN.fullmatch(whole[: _numbers(whole, question)[0].start]):  # as in "#### She has 18 eggs"
            return _closing_number(whole, question) if ends_the_reply else None
        if statement.kind == "phrase" and result != whole and not ends_the_reply:  # "Answer: 16 - 3 = 13. Then..."
            return None
    first = numbers[0]
    is_guess = any(_is_listed(result, first, other) for other in numbers[1:2]) or re.search(rf"\d.*{OR}.*\d.*=", whole)
    is_formula = statement.kind == "box" and (result.startswith("!", first.end) or "|" in result)
    has_two_units = numbers[1:] and re.fullmatch(r" [a-z]+,?(?: and)? ", result[first.end : numbers[1].start])
    is_mixed = has_two_units and re.match(r" (?:hour|minute|second|cent|inch|ounce)", result[numbers[1].end :])
    return UNREADABLE if is_guess or is_formula or is_mixed or first.value is None else first.value


def _number_word(text: str) -> Fraction | None:
    word = text.strip(" .").casefold()
    return Fraction(WORDS.index(word)) if word in WORDS else None


def _closing_number(text: str, question: str) -> Fraction | None:
    """The last sentence that has a number gives it: a result, or a number that the question did not have."""
    numbers = _numbers(text, question)
    if not numbers:
        return _number_word(text)
    if afterword := AFTERWORD.search(text, numbers[0].end):
        numbers = [number for number in numbers if number.start < afterword.start()]
    start = max([0, *(end.end() for end in SENTENCE_END.finditer(text, 0, numbers[-1].start))])
    candidates = [number for number in numbers if number.start >= start]
    if reason := re.search(r"\bbecause\b", text[candidates[0].end :].partition("\n")[0]):  # the claim comes before it
        candidates = [number for number in candidates if number.start < candidates[0].end + reason.start()]
    outside = [each for each in candidates if text.count("(", start, each.start) <= text.count(")", start, each.start)]
    candidates = outside or candidates  # "90 minutes (1.5 hours)"
    equals = text.rfind("=", start, candidates[-1].start)
    if equals >= 0:
        chosen = next(number for number in candidates if number.start > equals)
    else:
        given = {number.value for number in _numbers(_plain(question), "")}
        chosen = ([number for number in candidates if number.value not in given] or candidates)[-1]
    at = numbers.index(chosen)
    for earlier, later in zip(numbers[max(at - 1, 0) : at + 1], numbers[max(at - 1, 0) + 1 : at + 2], strict=False):
        if _is_listed(text, earlier, later):
            raise Guesses
    return chosen.value


def _is_listed(text: str, earlier: _Number, later: _Number) -> bool:
    """Whether two numbers are offered as alternatives: side by side, or each on a line of its own."""
    if earlier.value == later.value:
        return False
    between = text[earlier.end : later.start]
    if re.fullmatch(r"[\s*•,-]*\n[\s*•-]*", between):
        line_before, line_after = text[: earlier.start].rpartition("\n")[2], text[later.end :].partition("\n")[0]
        return not re.search(r"\w", line_before + line_after)
    return bool(LISTED.fullmatch(between))


def _plain(text: str) -> str:
    text = re.sub("[¼-¾⅐-⅞]", lambda found: " " + unicodedata.normalize("NFKC", found[0]).replace("\u2044", "/"), text)
    for pattern, replacement in REWRITES:
        text = pattern.sub(replacement, text)
    return text


def _numbers(text: str, question: str) -> list[_Number]:
    found: list[_Number] = []
    for match in NUMBER.finditer(text):
        start, end = match.span()
        is_operand = NOT_ALONE_BEFORE.search(text[max(start - 12, 0) : start]) or NOT_ALONE_AFTER.match(text, end)
        value = None if is_operand else _value(match, question)
        restates_as_percent = value and found and text.startswith("%", end) and found[-1].value == value / 100
        if not (restates_as_percent and re.fullmatch(r",? (?:or )?\(?", text[found[-1].end : start])):
            found.append(_Number(value, start, end))
    return found


def _value(match: re.Match[str], question: str) -> Fraction | None:
    if len(match[0]) > MAX_DIGITS or not (divisor := Fraction(match["divisor"] or 1)):
        return None
    value = Fraction("0" + re.sub("[, ]", "", match["digits"])) * Fraction(10) ** int(match["exponent"] or 0) / divisor
    value += int(match["mixed"] or 0)
    if match["scale"] and match["scale"] not in question:  # "How many million?" is answered in millions
        value *= SCALES[match["scale"]]
    return -value if match["sign"] else value
