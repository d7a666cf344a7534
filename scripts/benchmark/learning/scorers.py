"""These functions score a rollout's replies. For three tasks they are a check on Tercet's own rewards."""

import json
import re
from contextlib import suppress
from difflib import SequenceMatcher
from statistics import fmean

NUMBER = r"\d+(?:\.\d+)?"
CALCULATION = re.compile(rf"({NUMBER} ?[-+*/] ?{NUMBER})(?: ?= ?{NUMBER})?")


def label(replies, example):
    return float(replies[0].strip().removesuffix(".").lower() == example["answer"].lower())


def fields(replies, example):
    """Returns the F1 score of the reply's fields."""
    right = json.loads(example["answer"])
    try:
        given = json.loads(replies[0])
    except ValueError:
        return 0.0
    if not isinstance(given, dict):
        return 0.0
    hits = sum(str(given.get(name)).strip().lower() == value.strip().lower() for name, value in right.items())
    return 2 * hits / (len(given) + len(right))


def calculation(replies, example):
    """Returns 1 if the reply is a calculation that has the right value. Any result after it is ignored."""
    found = CALCULATION.fullmatch(replies[0].replace("$", "").strip())
    with suppress(ZeroDivisionError, SyntaxError):  # such as a number with a leading zero
        if found and abs(eval(found[1]) - float(example["answer"])) < 1e-6:  # it holds only digits and operators
            return 1.0
    return 0.0


def sorted_lists(replies, example):
    names = []
    scores = []
    for reply, new_names in zip(replies, example["info"]["names"], strict=True):
        names += [name.lower() for name in new_names]
        lists = re.findall(r"<list>([^<]*)</list>", reply.lower())
        listed = re.findall(r"\w+", lists[-1]) if lists else []
        scores.append(SequenceMatcher(None, listed, sorted(names)).ratio() ** 4)
    return fmean(scores)
