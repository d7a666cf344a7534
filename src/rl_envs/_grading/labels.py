"""This module finds the labels of a classification, and tells whether a reply gives one, for the `choice` reward.

A reply is never searched for a label: it must be one. So no list, hedge or denial can pass, in any language, and
neither can a copy of a question that happens to hold the label.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from fractions import Fraction
from statistics import median

import regex

from rl_envs._grading import texts
from rl_envs._grading.mentions import find_mentions
from rl_envs._grading.numbers import plain_number

MAX_LABELS = 200
MAX_LABEL_CHARACTERS = 100
MIN_ROWS_TO_SEE_REPEATS = 10  # in a smaller file, even labels may each occur only once
MIN_ROWS_TO_SEE_STRAYS = 5  # if most labels have this many rows, a label with one row is likely to be a mistake
MAX_DECORATION_CHARACTERS = 60  # by which a reply may be longer than its label

GAP_BETWEEN_WORDS = regex.compile(r"(?<=[\p{L}\p{M}])[ _-]+(?=\p{L})")  # not beside digits, since "1 2" is not 12
FINAL_PUNCTUATION = regex.compile(r"(?<=[^\s.!,;:]) ?[!,;:\uff01]+$")  # "?" and "..." hedge, so they stay
GOES_ON = (",", ";", ":")
LEAD_IN = regex.compile(
    r"""
    [*_]*                                                       # [*_]* allows for Markdown's emphasis
    (?:
        (?: (?:the|my) [ ] )?
        (?: (?:correct|right|final|best) [ ] )?
        (?: answer | label | category | class | intent | sentiment | topic | option | choice )
        [*_]* (?: [ ]is\b :? | [ ]?: )
        | it[ ]is\b | it's\b | this[ ]is\b
    )
    (?: [*_]+ (?=\s) )? \s*
    """,
    regex.VERBOSE,
)


def label_key(text: str) -> str:
    """Returns the form in which labels are compared. "PlayMusic", "play_music" and "Play music!" have the same."""
    text = FINAL_PUNCTUATION.sub("", texts.normalize(text))
    return GAP_BETWEEN_WORDS.sub("", text)


def find_labels(answers: Iterable[str]) -> dict[str, str]:
    """Returns each label's commonest spelling by its key. Raises ValueError if the answers are not labels.

    The labels are sorted, so that their order says nothing about any row.
    """
    spellings_by_key: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for answer, rows in Counter(answers).items():
        spelling = texts.INTEGER_WITH_ZERO_DECIMALS.sub(r"\g<integer>", answer)  # pandas may write 4 as 4.0
        spellings_by_key[label_key(answer)][spelling] += rows
    labels = [max(sorted(spellings), key=spellings.__getitem__) for spellings in spellings_by_key.values()]
    _check_are_labels(labels, [spellings.total() for spellings in spellings_by_key.values()])
    return {label_key(label): label for label in sorted(labels, key=_sort_key)}


def stray_labels(answers: Iterable[str]) -> list[str]:
    """Returns the answers that stand alone among labels that repeat, as a misspelling or a sheet's "#N/A" does."""
    rows_by_answer = Counter(answers)
    rows_by_key: Counter[str] = Counter()
    for answer, rows in rows_by_answer.items():
        rows_by_key[label_key(answer)] += rows
    if median(rows_by_key.values()) < MIN_ROWS_TO_SEE_STRAYS:
        return []
    return [answer for answer in rows_by_answer if rows_by_key[label_key(answer)] == 1]


def list_labels(labels: Collection[str]) -> str:
    """Returns the labels with commas between them. They are quoted if any has a comma itself."""
    if any("," in label for label in labels):
        return ", ".join(f'"{label}"' for label in labels)
    return ", ".join(labels)


def names_all(text: str, labels: Iterable[str]) -> bool:
    """Tells whether the text has each label as whole words. "Very good" does not also name "good"."""
    rest = texts.normalize(text)
    for label in sorted(labels, key=len, reverse=True):
        spans = find_mentions(rest, label)
        if not spans:
            return False
        for start, end in spans:
            rest = rest[:start] + " " * (end - start) + rest[end:]
    return True


def gives_label(reply: str, label: str, known_keys: Collection[str], cut_off: bool) -> bool:
    """Tells whether the reply is the label, alone or after words such as "The answer is"."""
    reply = texts.normalize(reply)
    if len(reply) > len(label) + MAX_DECORATION_CHARACTERS:
        return False
    key = label_key(label)
    if cut_off:
        may_be_longer_label = any(other != key and other.startswith(key) for other in known_keys)
        if may_be_longer_label or reply.endswith(GOES_ON):
            return False

    readings = list(texts.readings(FINAL_PUNCTUATION.sub("", reply)))
    if not any(label_key(reading) in known_keys for reading in readings):  # a label may itself begin as a lead-in does
        readings += _readings_after_lead_in(readings)
    for reading in readings:
        if reading == texts.normalize(label):
            return True
        if label_key(reading) == key and not _is_several_labels(reading, known_keys):
            return True
    return False


def _readings_after_lead_in(readings: list[str]) -> list[str]:
    shorter: list[str] = []
    for reading in readings:
        lead_in = LEAD_IN.match(reading)
        if lead_in:
            shorter += texts.readings(texts.normalize(reading[lead_in.end() :]))
    return shorter


def _is_several_labels(text: str, known_keys: Collection[str]) -> bool:
    """Tells a list from a label with other spacing: among blood groups, "A B" is not AB."""
    words = GAP_BETWEEN_WORDS.split(text)
    return len(words) > 1 and all(label_key(word) in known_keys for word in words)


def _check_are_labels(labels: list[str], row_counts: list[int]) -> None:
    if len(labels) == 1:
        raise ValueError(f'the reward "choice" needs two labels or more, but every training row has "{labels[0]}".')

    rows = sum(row_counts)
    seldom_repeat = rows >= MIN_ROWS_TO_SEE_REPEATS and row_counts.count(1) > rows / 2
    if seldom_repeat or len(labels) > MAX_LABELS:
        raise ValueError(
            f'the reward "choice" needs labels that repeat, and at most {MAX_LABELS} of them. But the {rows:,} '
            f'training rows have {len(labels):,} different answers, such as "{labels[0]}". '
            'Set answer_column to the column of labels, or use the reward "exact".'
        )


def _sort_key(label: str) -> tuple[bool, Fraction, str]:
    """Puts numbers first, by value, and then words."""
    number = plain_number(label)
    return number is None, number or Fraction(0), label.casefold()
