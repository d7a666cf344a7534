"""This module finds where a reply states its final answer, and decides which of several statements counts.

A reply states an answer in \\boxed{} or <answer> tags, or after #### or a phrase such as "the answer is".
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

MAX_REPLY_CHARACTERS = 20_000  # only this much of the end of a reply is read
MAX_BOX_CHARACTERS = 2000
CLOSING_DELIMITERS = {"box": "}", "tag": "</answer>"}  # the other kinds of statement end with their sentence

OR = r"\b(?:or|maybe|perhaps|possibly)\b"  # these words offer an alternative. It is a part of other patterns

# This matches what opens a statement. The name of the group that matches is the statement's kind.
MARKER = re.compile(
    r"""
    (?P<box> \\(?:boxed|fbox) [ ]? \{ )
    | (?P<hashes> (?<!\#) \#\#\#\# (?!\#) [ \t]* \n? )      # exactly four, as in GSM8K
    | (?P<tag> <answer> )
    | (?P<phrase>
        \banswer [*_]*                                      # [*_]* allows for Markdown's emphasis
        (?:
            (?: [ ]to[ ] [^.:\n]{1,60}? )?                  # "the answer to the question is"
            [ ] (?:is|would[ ]be|will[ ]be)\b [*_]* :?
            | [ ]? [:=]                                     # "Answer:"
        )
        [*_]* \s*
    )
    """,
    re.VERBOSE | re.IGNORECASE,
)
SENTENCE_END = re.compile(r"(?<=[.!?])\s|(?<=。)|\n")
UNESCAPED_BRACE = re.compile(r"(?<!\\)[{}]")
LETTER = re.compile(r"[^\W\d]")
FIGURE = re.compile(r"\d+(?:\.\d+)?")
# In Markdown, #### also starts a heading.
HEADING = re.compile(
    r"""
    [*_]*
    (?:
        step\b                                  # "#### Step 1"
        | \d+ [.):] [*_]* [ ]+ [*_]* [^\W\d]    # "#### 1. Add them"
    )
    """,
    re.VERBOSE | re.IGNORECASE,
)
# A worked solution ends in this.
FINAL_NUMBER_LINE = re.compile(r"####\s*(?P<number>-?\$?[\d.,/]*\d)\s*$")

# The following patterns examine the text that comes after a statement.
CORRECTION = re.compile(r"\b(wait|actually|correction|mistake|sorry|oops|wrong|incorrect|instead|no,)", re.IGNORECASE)
NEW_PROBLEM = re.compile(
    r"""
    \?
    | ^\W* (problem|question|q|exercise|example|human|user)\b [ \d*]* :     # "Question 2:"
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
NEXT_STEP = re.compile(r"\W*step \d", re.IGNORECASE)
ONLY_CONNECTIVES = re.compile(rf"(?:[\W_]|{OR}|\b(?:and|the|final|it|is|could|be)\b)*", re.IGNORECASE)
OR_ANOTHER_NUMBER = re.compile(rf"[\W_]*{OR}[\W_]*\d")


@dataclass(frozen=True)
class Statement:
    """A statement is one place where a reply says what its answer is."""

    kind: str  # "box", "hashes", "tag" or "phrase"
    text: str  # without the marker
    start: int  # of the marker
    end: int  # after any closing delimiter
    is_last_line: bool


class SeveralGuesses(Exception):
    """The reply gives several answers, and does not choose."""


class _Relation(Enum):
    """This says what a statement does to an earlier one that has another answer."""

    REPLACES = auto()
    IS_ANOTHER_GUESS = auto()
    RAMBLES_ON = auto()  # the reply was complete, and went on with a problem that it made up


def without_reasoning(reply: str) -> str:
    """Returns what follows the thinking block. A block that never ends leaves nothing."""
    if "</think>" in reply:
        _, _, after_thinking = reply.rpartition("</think>")
        return after_thinking.lstrip()
    if reply.lstrip().startswith("<think>"):
        return ""
    return reply


def final_answer(reply: str, read: Callable[[Statement], Any]) -> Any:
    """Returns what `read` makes of the statement that counts, or None if there is none. Raises SeveralGuesses.

    `read` returns None for a statement that holds no answer, such as a heading.
    A later statement replaces an earlier one, unless the reply had ended there and now rambles on.
    """
    reply = reply[-MAX_REPLY_CHARACTERS:]
    chosen = None
    chosen_answer = None
    is_guessing = False
    for statement in _statements(reply):
        answer = read(statement)
        if answer is None:
            continue
        if chosen and answer != chosen_answer:
            relation = _relation(chosen, statement, between=reply[chosen.end : statement.start])
            if relation is _Relation.RAMBLES_ON:
                break
            is_guessing = relation is _Relation.IS_ANOTHER_GUESS
        chosen = statement
        chosen_answer = answer

    if is_guessing:
        raise SeveralGuesses
    if chosen and OR_ANOTHER_NUMBER.match(reply, chosen.end):  # "\boxed{17} or 18"
        raise SeveralGuesses
    return chosen_answer


def solution_answer(solution: str) -> str | None:
    """Returns the final answer of a worked solution, which ends in `#### NUMBER` or holds a \\boxed{}."""
    last_line = FINAL_NUMBER_LINE.search(solution)
    if last_line:
        return last_line["number"].replace(",", "")
    if "\\" not in solution:  # this spares most answers the search for a box
        return None
    boxes = [statement.text for statement in _statements(solution) if statement.kind == "box"]
    return boxes[-1] if boxes else None


def _relation(earlier: Statement, later: Statement, between: str) -> _Relation:
    if CORRECTION.search(between):  # "#### 4. No, wait. #### 6"
        return _Relation.REPLACES
    if ONLY_CONNECTIVES.fullmatch(between) and (later.kind == earlier.kind or re.search(OR, between)):
        return _Relation.IS_ANOTHER_GUESS  # "#### 4 #### 6"

    keeps_working = _keeps_working(earlier, between)
    starts_new_problem = bool(NEW_PROBLEM.search(between))
    should_have_been_last = earlier.kind == "hashes" and not LETTER.search(earlier.text)  # "#### 42"
    if should_have_been_last:
        replaces = keeps_working and not starts_new_problem
    else:
        replaces = keeps_working or not starts_new_problem
    return _Relation.REPLACES if replaces else _Relation.RAMBLES_ON


def _keeps_working(statement: Statement, following_text: str) -> bool:
    """Tells whether the text after a statement uses its result, or goes on to a next step."""
    figures = FIGURE.findall(statement.text)
    if figures and figures[-1] in FIGURE.findall(following_text):
        return True
    return bool(NEXT_STEP.match(following_text))


def _statements(reply: str) -> Iterator[Statement]:
    for marker in MARKER.finditer(reply):
        kind = marker.lastgroup or ""
        text_start = marker.end()
        text_end = _end_of_text(kind, reply, text_start)
        if text_end is None:
            continue
        text = reply[text_start:text_end].strip()
        if not text:
            continue
        if kind != "box" and MARKER.search(text):  # in "The answer is \boxed{4}", the inner statement counts
            continue
        if kind in ("hashes", "phrase") and HEADING.match(reply, text_start) and "\n" in reply[text_start:].strip():
            continue
        yield Statement(
            kind=kind,
            text=text,
            start=marker.start(),
            end=text_end + len(CLOSING_DELIMITERS.get(kind, "")),
            is_last_line=not reply[text_end:].strip(),
        )


def _end_of_text(kind: str, reply: str, start: int) -> int | None:
    """Returns where a statement's text ends, or None if it is never closed."""
    if kind == "box":
        return _closing_brace(reply, start)
    if kind == "tag":
        end = reply.find("</answer>", start)
        return end if end >= 0 else None
    sentence_end = SENTENCE_END.search(reply, start)
    return sentence_end.start() if sentence_end else len(reply)


def _closing_brace(reply: str, start: int) -> int | None:
    depth = 1
    for brace in UNESCAPED_BRACE.finditer(reply[start : start + MAX_BOX_CHARACTERS]):
        depth += 1 if brace.group() == "{" else -1
        if depth == 0:
            return start + brace.start()
    return None
