"""This module rewrites LaTeX, Markdown and typography into the one plain notation in which numbers are then read."""

import re
import unicodedata

VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
FRACTION_SLASH = "\u2044"


def _rewrite(pattern: str, to: str) -> tuple[re.Pattern[str], str]:
    return re.compile(pattern, re.VERBOSE), to


# They are applied in this order. The patterns are verbose, so a space that must match is written [ ].
REWRITES = [
    # \text{hens} becomes hens.
    _rewrite(r"\\(?:text|textbf|mathrm|mathbf|mbox) \{ ([^{}]*) \}", to=r" \1 "),
    # 1{,}200 becomes 1,200.
    _rewrite(r"\{,\}", to=","),
    # A thin or no-break space between thousands becomes a plain one.
    _rewrite(r"(?<=\d) (?: \\[,; ] | [\u00a0\u2009\u202f] ) (?=\d{3})", to=" "),
    # What says nothing about a value is dropped.
    _rewrite(
        r"""
        \\[,;! ]                # LaTeX's spaces
        | \\[()\[\]]            # the delimiters of a formula
        | \\(?:left|right)\b
        | \\?[$€£¥₹]
        | ` | __                # Markdown
        """,
        to="",
    ),
    # A number in bold is given as the result, so **72** becomes = 72.
    _rewrite(r"(?<!\d) \*\* ( -? \d [\d,.]* %? ) \*\* (?!\d)", to=r"= \1"),
    # Other bold is dropped. Between digits, as in 2**3, it is a power.
    _rewrite(r"(?<!\d) \*\* | \*\* (?!\d)", to=""),
    # A minus sign or a dash becomes a hyphen.
    _rewrite(r"[\u2212\u2012\u2013\uff0d]", to="-"),
    # The exponent of a unit is no number.
    _rewrite(
        r"""
        (?<=[a-zA-Z]) ( [ ]? \^ \{? [23] \}? | [²³] ) (?!\d)    # m^2 or m²
        | \^ \{? \\circ \}?                                     # degrees
        """,
        to="",
    ),
    # 2\frac{1}{2} becomes 2 1/2.
    _rewrite(r"(?<![\w}]) (-?) (\d+) [ ]? \\[dt]?frac \{(\d+)\} \{(\d+)\}", to=r"\1\2 \3/\4"),
    # \frac{-1}{2} becomes -1/2.
    _rewrite(r"\\[dt]?frac [ ]? \{(-?[\d.]+)\} \{([\d.]+)\}", to=r"\1/\2"),
    # \frac12 becomes 1/2.
    _rewrite(r"\\[dt]?frac [ ]? (\d) (\d)", to=r"\1/\2"),
    # 1.5 \times 10^{3} becomes 1.5e3.
    _rewrite(r"(?<=\d) [ ]? (?: \\times | \\cdot | [x\u00d7*] ) [ ]? 10\^ \{? (-?\d+) \}?", to=r"e\1"),
    # An approximate result is a result.
    _rewrite(r"\\approx | ≈", to="="),
    # "is minus 5" becomes "is -5".
    _rewrite(r"(?<!\d[ ]) \b(?:is|be|of) [ ] (?:minus|negative) [ ] (?=\d)", to="is -"),
    # "minus 5", at the start, becomes "-5".
    _rewrite(r"^ (?:minus|negative) [ ] (?=\d)", to="-"),
    # A calculation in brackets after the claim is dropped, as in "he has 18 left (20 - 2)."
    _rewrite(r"(?<=[a-z]) [ ] \( [\d .,+*/x-]+ \) (?= \.? \s* $ )", to=""),
]


def plain_notation(text: str) -> str:
    """Returns the text with its numbers written as in 1,200 or -1/2 or 2 1/2 or 1.5e3."""
    text = VULGAR_FRACTION.sub(_spell_out_fraction, text)
    for pattern, replacement in REWRITES:
        text = pattern.sub(replacement, text)
    return text


def _spell_out_fraction(match: re.Match[str]) -> str:
    """Turns ½ into 1/2, after a space, so that 2½ does not become 21/2."""
    return " " + unicodedata.normalize("NFKC", match.group()).replace(FRACTION_SLASH, "/")
