"""This module tells whether a longer reply gives an answer, for the `contains` reward.

A plain search would reward a reply that lists every possible answer. So a mention does not count if the reply
denies it, or offers it as one guess among several. To see that, the right answers are masked out of the reply, and
the rest is examined. `known_answers` are the normalized answers of all rows of the user's table.
"""

from collections.abc import Collection

import regex

from rl_envs._grading.statements import SENTENCE_END
from rl_envs._grading.texts import normalize

Span = tuple[int, int]  # where a mention starts and ends

MASK = "\0"  # this stands for each character of a right answer
DENIAL_CHARACTERS = 30  # this much of the text before a mention can deny it
MAX_SHORT_ITEM_WORDS = 2
FILLERS = {"well", "yes", "so", "sure", "however", "of course", "obviously", "i think", "thus", "therefore", "hello"}

# In these scripts words are not set apart by spaces, or take their particles without one.
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
# This is a letter, a mark or a digit of any other script. The difference of two sets needs the flag regex.V1.
WORD_CHARACTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED_SCRIPTS}]]"

DENIAL_BEFORE = regex.compile(
    r"""
    (?:
        (?: \b(?:not|cannot|never|neither|nor|no|nothing) | n't ) [ ]
        (?: (?:an?|the|be|in|at|very|really|so) [ ] ){0,2}      # "cannot be in Paris"
        [*_"']*                                                 # emphasis or quotes
        | \bnon-                                                # "non-toxic"
    ) $
    """,
    regex.VERBOSE,
)
DENIAL_AFTER = regex.compile(
    r"""
    [*_"']*
    (?:
        \?                                                      # "Paris? No, Lyon."
        | [ ]is[ ] (?: wrong | incorrect | not[ ] (?:it|right|correct|the[ ]answer) )
    )
    """,
    regex.VERBOSE,
)

# In the following patterns, または is "or" in Japanese, and 或 and 或者 are "or" in Chinese.
ITEM_SEPARATOR = regex.compile(
    r"""
    \s*
    (?: [,;/|\n、] | \b(?:or|and|maybe|perhaps|vs|versus|but[ ]also)\b | または | 或者? )
    \s*
    """,
    regex.VERBOSE,
)
OR_AFTER = regex.compile(r"\W*(?:or\b|または|或)(?P<alternative>.*)")
OR_BEFORE = regex.compile(
    r"""
    (?P<alternative> [^.\n]* )
    (?: \bor | または | 或者? ) \W*
    (?: an?[ ] | the[ ] | maybe[ ] | perhaps[ ] )? $
    """,
    regex.VERBOSE | regex.REVERSE,  # it searches from the end, where it is anchored
)
SYNONYM_AFTER = regex.compile(
    r"""
    ,[ ]or[ ] (?!maybe|perhaps|possibly)
    (?P<synonym> (?: (?![ ]or[ ]) [^,.] )+ )    # up to the next comma or full stop
    (?: [,.] (?![ ]or) .* )?                    # and no second "or" follows
    """,
    regex.VERBOSE | regex.DOTALL,
)

ITEM_NUMBER = regex.compile(r"^\d+[.)] ")
ITEM_CONTENT = regex.compile(rf"[\p{{L}}\p{{N}}{MASK}]")
# A reply's items are written as one letter each (see `_item_letter`), and these two search that string.
LIST_OF_GUESSES = regex.compile(
    r"""
    sas | ssa       # the answer is the second or the third of three short items
    | [ae]sss       # three short items follow the answer
    """,
    regex.VERBOSE,
)
ANSWER_AND_TWO_ITEMS = regex.compile("[ae]ss")


def find_mentions(text: str, answer: str) -> list[Span]:
    """Returns the places where a normalized text has the answer as whole words."""
    wanted = normalize(answer).replace("\n", " ")
    if not wanted:
        return []
    pattern = _boundary_before(wanted[0]) + regex.escape(wanted) + _boundary_after(wanted[-1])
    return [match.span() for match in regex.finditer(pattern, text.replace("\n", " "), regex.V1)]


def _boundary_before(first_character: str) -> str:
    pattern = ""
    if regex.match(WORD_CHARACTER, first_character, regex.V1):
        pattern += rf"(?<!{WORD_CHARACTER})"
    if first_character.isdigit():
        pattern += r"(?<!\d[.,/]|[-.])"  # 2 is not in 1/2, in 1.2 or in -2
    return pattern


def _boundary_after(last_character: str) -> str:
    pattern = ""
    if regex.match(WORD_CHARACTER, last_character, regex.V1):
        pattern += rf"(?!{WORD_CHARACTER})"
    if last_character.isdigit():
        pattern += r"(?![,/]\d|\.0*[1-9])"  # 12 is in 12.0, but not in 12.5, in 12/5 or in 12,000
    else:
        pattern += r"(?![+#])"  # C is not in C++ or in C#
    return pattern


def contains_answer(reply: str, answers: list[str], known_answers: Collection[str], are_labels: bool) -> bool:
    """Tells whether the reply has one of the answers, and does not deny it or offer it as one guess of several.

    If the known answers `are_labels` of a classification, the reply is also searched for the other labels.
    """
    text = normalize(reply)
    spans = []
    for answer in answers:
        if _has_right_case(reply, answer):
            spans += find_mentions(text, answer)
    if all(_is_denied(text, start, end) for start, end in spans):  # also if there is no mention
        return False

    masked = text
    for start, end in spans:
        masked = masked[:start] + MASK * (end - start) + masked[end:]

    if are_labels:
        labels = [label for label in known_answers if _has_right_case(reply, label.upper())]
        if _offers_another_label(text, masked, labels):
            return False
    if _is_a_list(masked, known_answers):
        return False
    return not any(_is_one_alternative(masked[:start], masked[end:], known_answers) for start, end in spans)


def _has_right_case(reply: str, answer: str) -> bool:
    """Tells the option "A" from the article "a". Case matters only for an answer that is one capital letter."""
    if not regex.fullmatch("[A-Z]", answer):
        return True
    if len(reply.strip(" .*()")) == 1:
        return True
    if answer in ("A", "I"):  # in "A cat" and "I'm sure" these are words, but not in "A is right"
        return bool(regex.search(rf"(?<!\w){answer}(?!\w|'| (?!is\b)[a-z])", reply))
    return bool(regex.search(rf"\b{answer}\b", reply))


def _is_denied(text: str, start: int, end: int) -> bool:
    before = text[max(start - DENIAL_CHARACTERS, 0) : start]
    return bool(DENIAL_BEFORE.search(before) or DENIAL_AFTER.match(text, end))


def _offers_another_label(text: str, masked: str, labels: list[str]) -> bool:
    other_spans = []
    for label in labels:
        for start, end in find_mentions(text, label):
            is_within_answer = not masked[start:end].strip(MASK)
            if not is_within_answer and not _is_denied(text, start, end):
                other_spans.append((start, end))
    if len(other_spans) == 1:
        start, end = other_spans[0]
        return not _is_in_passing(text, masked, start, end)
    return len(other_spans) > 1


def _is_in_passing(text: str, masked: str, start: int, end: int) -> bool:
    """Tells whether a label only happens to follow the answer: "Paris is in France" or "Yes. There is no doubt"."""
    between = masked[masked.index(MASK) : start].strip(MASK)
    follows_words = regex.search(r"\w", ITEM_SEPARATOR.sub("", between))
    if not follows_words:
        return False
    is_in_same_sentence = not SENTENCE_END.search(between)
    precedes_a_word = bool(regex.match(r" \w", text[end:]))
    return is_in_same_sentence or precedes_a_word


def _is_a_list(masked: str, known_answers: Collection[str]) -> bool:
    """Tells whether the answer is one of three or more short items, or stands among other rows' answers."""
    items = _list_items(masked)
    letters = "".join(map(_item_letter, items))
    known_items = sum(item in known_answers for item in items)
    if LIST_OF_GUESSES.search(letters) or known_items > 1:
        return True
    # At the head of just three items it is no guess, unless another row has one of them: "Honolulu, Hawaii, USA".
    if known_items == 1 and ANSWER_AND_TWO_ITEMS.search(letters):
        return True
    other_words = masked.replace(MASK, " ").split()
    return len(other_words) > 1 and all(word in known_answers for word in other_words)  # "billing shipping refund"


def _list_items(masked: str) -> list[str]:
    """Splits a reply at commas, lines and words such as "or", and removes bullets and items that say nothing."""
    items = []
    for part in ITEM_SEPARATOR.split(masked):
        item = ITEM_NUMBER.sub("", part).strip(" -*•.\"'")
        if ITEM_CONTENT.search(item) and item not in FILLERS:
            items.append(item)
    return items


def _item_letter(item: str) -> str:
    """Returns "a" for the answer alone, "e" for an item that ends with it, "s" for another short item, or else "-"."""
    if not item.strip(MASK):
        return "a"
    if item.endswith(MASK):
        return "e"
    if MASK not in item and len(item.split()) <= MAX_SHORT_ITEM_WORDS:
        return "s"
    return "-"


def _is_one_alternative(before: str, after: str, known_answers: Collection[str]) -> bool:
    """Tells from the masked text on each side of a mention whether "or" joins it to anything but a right answer."""
    or_before = OR_BEFORE.search(before)
    synonym = SYNONYM_AFTER.fullmatch(after)
    if synonym and synonym["synonym"] not in known_answers and not or_before:  # "Water, or H2O" only names it again
        return False
    if or_before and MASK not in or_before["alternative"]:
        return True

    rest_of_sentence, _, _ = after.partition(". ")
    # The x keeps the pattern from skipping another masked answer as if it were punctuation.
    or_after = OR_AFTER.match(rest_of_sentence.replace(MASK, f"x{MASK}"))
    return bool(or_after and MASK not in or_after["alternative"])
