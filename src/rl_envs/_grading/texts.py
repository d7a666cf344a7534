"""Compares a reply's text with an answer as a person would, in any script."""

import unicodedata
from collections.abc import Collection, Iterator

import regex

from rl_envs._grading.statements import SENTENCE_END, Guesses, final_answer

TYPOGRAPHY = str.maketrans("\u2018\u2019\u02bc\u201c\u201d\u2010\u2011\u2013\u2212", "'''\"\"----")
WRAPPERS = ("**", "*", "`", '""', "''", "「」", "«»")  # one text stands for both ends
# In these scripts words are not set apart by spaces, or take their particles without one.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]"
SEPARATOR = regex.compile(r"\s*(?:[,;/|\n、]|\b(?:or|and|maybe|perhaps|vs|versus|but also)\b|または|或者?)\s*")
OR_AFTER = regex.compile(r"\W*(?:or\b|または|或)(.*)")
OR_BEFORE = regex.compile(r"(?r)([^.\n]*)(?:\bor|または|或者?)\W*(?:an? |the |maybe |perhaps )?$")
DENIAL = regex.compile(
    r"(?:(?:\b(?:not|cannot|never|neither|nor|no|nothing)|n't) "
    r"(?:(?:an?|the|be|in|at|very|really|so) ){0,2}[*_\"']*|\bnon-)$"
)
RETRACTION = regex.compile(r"[*_\"']*(?:\?| is (?:wrong|incorrect|not (?:it|right|correct|the answer)))")
MASK = "\0"  # stands for each character of a right answer, while the rest of a reply is examined
FILLERS = {"well", "yes", "so", "sure", "however", "of course", "obviously", "i think", "thus", "therefore", "hello"}
HEDGE = regex.compile(r"\b(?:might|may|maybe|perhaps|could|if|whether|let me|let's)\b|\?")


def plain(text: str, keep_case: bool = False) -> str:
    """In NFC, with straight quotes and single spaces, and without a final full stop. 12.0 becomes 12."""
    text = unicodedata.normalize("NFC", text if keep_case else text.casefold()).translate(TYPOGRAPHY)
    text = "\n".join(" ".join(line.split()) for line in text.splitlines() if line.strip())
    text = regex.sub(r"(?<=[^.])[.。।]$", "", text)
    return regex.sub(r"^(-?(?:0|[1-9]\d*))\.0+$", r"\1", text)


def is_same(given: str, answer: str) -> bool:
    """The reply may wrap the answer in quotes or in Markdown's emphasis."""
    wanted = plain(answer).replace("\n", " ")
    return any(form.replace("\n", " ") == wanted for form in _unwrapped(plain(given)))


def stated_text(reply: str) -> str | None:
    """The answer that the reply states as such. It is empty if the reply states several."""
    try:
        return final_answer(reply, lambda statement: plain(statement.text, keep_case=True).strip("*_` ") or None)
    except Guesses:
        return ""


def settled_part(reply: str) -> str:
    """What counts of a reply that was cut off: its stated answer, or a whole first sentence that does not hedge."""
    if (stated := stated_text(reply)) is not None:
        return stated
    first, *rest = SENTENCE_END.split(reply.strip(), maxsplit=1)
    return first if rest and not HEDGE.search(first.casefold()) else ""


def mentions(text: str, answer: str) -> list[tuple[int, int]]:
    """The places where a plain text has the answer as whole words."""
    wanted = plain(answer).replace("\n", " ")
    before = rf"(?<!{LETTER})" if regex.match(LETTER, wanted, regex.V1) else ""
    after = rf"(?!{LETTER})" if regex.match(LETTER, wanted[-1:], regex.V1) else ""
    before += r"(?<!\d[.,/]|[-.])" if wanted[:1].isdigit() else ""
    after += r"(?![,/]\d|\.0*[1-9])" if wanted[-1:].isdigit() else r"(?![+#])"
    pattern = regex.compile(before + regex.escape(wanted) + after, regex.V1)
    return [found.span() for found in pattern.finditer(text.replace("\n", " "))] if wanted else []


def contains_answer(reply: str, answers: list[str], rivals: Collection[str], are_labels: bool) -> bool:
    """Whether the reply has one of the answers, and does not deny it or offer it as one guess of several.

    `rivals` are the plain answers of all rows. If they `are_labels`, the reply is also searched for the others.
    """
    text = plain(reply)
    places = [place for answer in answers if _has_its_case(reply, answer) for place in mentions(text, answer)]
    if all(_is_denied(text, *place) for place in places):
        return False
    masked = text
    for start, end in places:
        masked = masked[:start] + MASK * (end - start) + masked[end:]
    labels = [label for label in rivals if _has_its_case(reply, label.upper())] if are_labels else []
    return not (
        _offers_another_label(text, masked, labels)
        or _is_a_list(masked, rivals)
        or any(_is_one_alternative(masked, start, end, rivals) for start, end in places)
    )


def _is_denied(text: str, start: int, end: int) -> bool:
    return bool(DENIAL.search(text[max(start - 30, 0) : start]) or RETRACTION.match(text, end))


def _offers_another_label(text: str, masked: str, labels: list[str]) -> bool:
    """One other label may follow the answer in passing, as in "Paris is in France" or "Yes. There is no doubt"."""
    places = [(start, end) for label in labels for start, end in mentions(text, label)]
    others = [
        (start, end) for start, end in places if masked[start:end].strip(MASK) and not _is_denied(text, start, end)
    ]
    if len(others) != 1:
        return bool(others)
    start, end = others[0]
    between = masked[masked.index(MASK) : start].strip(MASK)
    follows_words = bool(regex.search(r"\w", SEPARATOR.sub("", between)))
    return not (follows_words and (not SENTENCE_END.search(between) or regex.match(r" \w", text[end:])))


def _is_a_list(masked: str, rivals: Collection[str]) -> bool:
    """Whether the answer is one of three or more short items, or stands among other rows' answers.

    At the head of just three it is not, unless another row has one of them: "Honolulu, Hawaii, USA" is one answer.
    """
    items = [regex.sub(r"^\d+[.)] ", "", item).strip(" -*•.\"'") for item in SEPARATOR.split(masked)]
    items = [item for item in items if regex.search(rf"[\p{{L}}\p{{N}}{MASK}]", item) and item not in FILLERS]
    rival_items = sum(item in rivals for item in items)
    # "a" is the answer alone, "e" an item that ends with it, "s" another short item, and "-" anything else.
    kinds = "".join(map(_kind_of_item, items))
    is_listed = regex.search("sas|ssa|[ae]sss", kinds) or (rival_items and regex.search("[ae]ss", kinds))
    words = masked.replace(MASK, " ").split()
    return bool(is_listed) or rival_items > 1 or (len(words) > 1 and all(word in rivals for word in words))


def _kind_of_item(item: str) -> str:
    if MASK in item:
        return "a" if not item.strip(MASK) else "e" if item.endswith(MASK) else "-"
    return "s" if len(item.split()) <= 2 else "-"


def _has_its_case(reply: str, answer: str) -> bool:
    """The option "A" is not the article "a"."""
    if not regex.fullmatch("[A-Z]", answer) or len(reply.strip(" .*()")) == 1:
        return True
    return bool(regex.search(rf"(?<!\w){answer}(?!\w|'| (?!is\b)[a-z])" if answer in "AI" else rf"\b{answer}\b", reply))


def _is_one_alternative(masked: str, start: int, end: int, rivals: Collection[str]) -> bool:
    """Whether "or" joins the answer to anything but another right answer. "Water, or H2O" only names it again."""
    synonym = regex.fullmatch(
        r", or (?!maybe|perhaps|possibly)((?:(?! or )[^,.])+)(?:[,.](?! or).*)?", masked[end:], regex.DOTALL
    )
    if synonym and synonym[1] not in rivals and not OR_BEFORE.search(masked[:start]):
        return False
    after, before = (
        OR_AFTER.match(masked[end:].partition(". ")[0].replace(MASK, f"x{MASK}")),
        OR_BEFORE.search(masked[:start]),
    )
    return bool((after and MASK not in after[1]) or (before and MASK not in before[1]))


def _unwrapped(text: str) -> Iterator[str]:
    yield text
    yield regex.sub(r"(?<=\p{L}\p{L})[!\uff01]$", "", text)
    if regex.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text):
        yield plain(text.replace(",", ""))
    if boxed := regex.fullmatch(r"\$?\\boxed\{(?:\\text\{(.*)\}|(.*))\}\$?", text):
        yield plain(boxed[1] or boxed[2] or "")
    for wrapper in WRAPPERS:
        opening, closing = (wrapper, wrapper) if wrapper[0] in "*_`" else (wrapper[0], wrapper[1])
        if len(text) > 2 * len(opening) and text.startswith(opening) and text.endswith(closing):
            yield from _unwrapped(plain(text[len(opening) : -len(closing)]))
            return
