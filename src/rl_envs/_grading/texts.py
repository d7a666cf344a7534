"""This module tells whether a reply's text is the same as an answer, as a person would, in any script."""

import unicodedata
from collections.abc import Iterator

import regex

from rl_envs._grading.statements import SENTENCE_END, SeveralGuesses, Statement, final_answer

# Curly quotes become straight ones, and dashes become hyphens.
TYPOGRAPHY = str.maketrans("\u2018\u2019\u02bc\u201c\u201d\u2010\u2011\u2013\u2212", "'''\"\"----")
# A reply may put its answer between one of these pairs.
WRAPPERS = (("**", "**"), ("*", "*"), ("`", "`"), ('"', '"'), ("'", "'"), ("「", "」"), ("«", "»"))

FINAL_FULL_STOP = regex.compile(r"(?<=[^.])[.。।]$")  # but not the end of "..."
FINAL_EXCLAMATION_MARK = regex.compile(r"(?<=\p{L}\p{L})[!\uff01]$")  # after a word, since 5! and n! are factorials
INTEGER_WITH_ZERO_DECIMALS = regex.compile(r"^(?P<integer>-?(?:0|[1-9]\d*))\.0+$")  # 12.0
NUMBER_WITH_COMMAS = regex.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")  # 1,200.5
BOXED = regex.compile(
    r"""
    \$? \\boxed\{
    (?: \\text\{ (?P<text>.*) \} | (?P<other>.*) )
    \} \$?
    """,
    regex.VERBOSE,
)
HEDGE = regex.compile(r"\b(?:might|may|maybe|perhaps|could|if|whether|let me|let's)\b|\?")


def normalize(text: str, keep_case: bool = False) -> str:
    """Returns the text in NFC, with straight quotes and single spaces, and without a final full stop. 12.0 is 12."""
    if not keep_case:
        text = text.casefold()
    text = unicodedata.normalize("NFC", text).translate(TYPOGRAPHY)
    lines = [" ".join(line.split()) for line in text.splitlines() if line.strip()]
    text = FINAL_FULL_STOP.sub("", "\n".join(lines))
    return INTEGER_WITH_ZERO_DECIMALS.sub(r"\g<integer>", text)


def is_same(reply: str, answer: str) -> bool:
    """Tells whether the reply is the answer, which it may wrap in quotes, in a box or in Markdown's emphasis."""
    wanted = normalize(answer).replace("\n", " ")
    return any(reading.replace("\n", " ") == wanted for reading in readings(normalize(reply)))


def stated_text(reply: str) -> str | None:
    """Returns the answer that the reply states as such. It is None if it states none, and empty if several."""
    try:
        return final_answer(reply, _text_of_statement)
    except SeveralGuesses:
        return ""


def settled_part(reply: str) -> str:
    """Returns what counts of a cut-off reply: its stated answer, or a complete first sentence that does not hedge."""
    stated = stated_text(reply)
    if stated is not None:
        return stated
    first_sentence, *rest = SENTENCE_END.split(reply.strip(), maxsplit=1)
    is_complete = bool(rest)
    if is_complete and not HEDGE.search(first_sentence.casefold()):
        return first_sentence
    return ""


def readings(text: str) -> Iterator[str]:
    """Yields a normalized text, and then what it is without each kind of decoration."""
    yield text
    yield FINAL_EXCLAMATION_MARK.sub("", text)
    if NUMBER_WITH_COMMAS.fullmatch(text):
        yield normalize(text.replace(",", ""))
    boxed = BOXED.fullmatch(text)
    if boxed:
        yield normalize(boxed["text"] or boxed["other"] or "")
    for opening, closing in WRAPPERS:
        if len(text) > len(opening) + len(closing) and text.startswith(opening) and text.endswith(closing):
            inside = text[len(opening) : -len(closing)]
            yield from readings(normalize(inside))
            return


def _text_of_statement(statement: Statement) -> str | None:
    return normalize(statement.text, keep_case=True).strip("*_` ") or None
