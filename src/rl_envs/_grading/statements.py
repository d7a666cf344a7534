"""Finds where a reply states its final answer: in \\boxed{} or <answer> tags, or after #### or "the answer is"."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

MAX_CHARACTERS = 20_000  # at the end of a reply, which are read
MARKER = re.compile(
    r"(?P<box>\\(?:boxed|fbox) ?\{)|(?P<hashes>(?<!#)####(?!#)[ \t]*\n?)|(?P<tag><answer>)"
    r"|(?P<phrase>\banswer[*_]*(?:(?: to [^.:\n]{1,60}?)? (?:is|would be|will be)\b[*_]*:?| ?[:=])[*_]*\s*)",
    re.IGNORECASE,
)
SENTENCE_END = re.compile(r"(?<=[.!?])\s|(?<=。)|\n")
HEADING = re.compile(r"[*_]*(?:step\b|\d+[.):][*_]* +[*_]*[^\W\d])", re.IGNORECASE)
CORRECTION = re.compile(r"\b(wait|actually|correction|mistake|sorry|oops|wrong|incorrect|instead|no,)", re.IGNORECASE)
NEW_PROBLEM = re.compile(
    r"\?|^\W*(problem|question|q|exercise|example|human|user)\b[ \d*]*:", re.IGNORECASE | re.MULTILINE
)
FIGURE = re.compile(r"\d+(?:\.\d+)?")
OR = r"\b(?:or|maybe|perhaps|possibly)\b"
ALTERNATIVE = re.compile(rf"(?:[\W_]|{OR}|\b(?:and|the|final|it|is|could|be)\b)*", re.IGNORECASE)


@dataclass(frozen=True)
class Statement:
    kind: str  # a group of MARKER
    text: str
    start: int
    end: int
    is_last_line: bool


class Guesses(Exception):
    """The reply gives several answers, and does not choose."""


def without_reasoning(reply: str) -> str:
    """What follows the thinking block. A block that never ends leaves nothing."""
    if "</think>" in reply:
        return reply.rpartition("</think>")[2].lstrip()
    return "" if reply.lstrip().startswith("<think>") else reply


def final_answer(reply: str, read: Callable[[Statement], Any]) -> Any:
    """Returns what `read` makes of the statement that counts, or None if there is none. Raises Guesses.

    `read` returns None for a statement that holds no answer, such as a heading.
    A later statement replaces an earlier one, unless the reply had ended there and now rambles on.
    """
    reply = reply[-MAX_CHARACTERS:]
    chosen, value, is_guessing = None, None, False
    for statement in _statements(reply):
        if (found := read(statement)) is None:
            continue
        if chosen and found != value:
            relation = _relation(chosen, statement, reply[chosen.end : statement.start])
            if relation == "rambles on":
                break
            is_guessing = relation == "is another guess"
        chosen, value = statement, found
    if is_guessing or (chosen and re.match(rf"[\W_]*{OR}[\W_]*\d", reply[chosen.end :])):
        raise Guesses
    return value


def _relation(
    earlier: Statement, later: Statement, between: str
) -> Literal["replaces", "is another guess", "rambles on"]:
    """What a statement does to an earlier one that has another answer."""
    if CORRECTION.search(between):  # "#### 4. No, wait. #### 6"
        return "replaces"
    if ALTERNATIVE.fullmatch(between) and (later.kind == earlier.kind or re.search(OR, between)):  # "#### 4 #### 6"
        return "is another guess"
    figures = FIGURE.findall(earlier.text)[-1:]
    works_on = bool(set(figures) & set(FIGURE.findall(between)) or re.match(r"\W*step \d", between, re.IGNORECASE))
    asks_anew = bool(NEW_PROBLEM.search(between))
    if earlier.kind == "hashes" and not re.search(r"[^\W\d]", earlier.text):  # the line that should have been the last
        return "replaces" if works_on and not asks_anew else "rambles on"
    return "replaces" if works_on or not asks_anew else "rambles on"


def solution_answer(solution: str) -> str | None:
    """Returns the final answer of a worked solution, which ends in `#### NUMBER` or holds a \\boxed{}."""
    if found := re.search(r"####\s*(-?\$?[\d.,/]*\d)\s*$", solution):
        return found[1].replace(",", "")
    boxes = [each.text for each in _statements(solution) if each.kind == "box"] if "\\" in solution else []
    return boxes[-1] if boxes else None


def _statements(reply: str) -> Iterator[Statement]:
    for marker in MARKER.finditer(reply):
        kind, start = marker.lastgroup or "", marker.end()
        end = _end_of(kind, reply, start)
        text = reply[start:end].strip()
        is_last_line = not reply[end:].strip()
        if end < 0 or not text or (kind != "box" and MARKER.search(text)):  # the inner statement counts
            continue
        if kind in ("hashes", "phrase") and HEADING.match(reply, start) and "\n" in reply[start:].strip():
            continue
        yield Statement(
            kind, text, marker.start(), end + {"box": 1, "tag": len("</answer>")}.get(kind, 0), is_last_line
        )


def _end_of(kind: str, reply: str, start: int) -> int:
    """Returns -1 for a statement that is never closed."""
    if kind == "tag":
        return reply.find("</answer>", start)
    if kind != "box":
        found = SENTENCE_END.search(reply, start)
        return found.start() if found else len(reply)
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", reply[start : start + 2000]):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return start + brace.start()
    return -1
