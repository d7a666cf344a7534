"""The quickstart: read a generated sentence, and answer a question about it with the one right word.

A small chat model tends to repeat the sentence instead. A reply that holds the right word earns 1 / its number
of words, so there is a slope to climb, and only the word alone earns 1.
"""

import random
import re
from itertools import product
from typing import Any

import verifiers as vf
from datasets import Dataset

SYSTEM_PROMPT = "Answer in one word."
NAMES = ["Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Julia", "Leo", "Maria", "Paul"]
COLORS = ["red", "blue", "green", "yellow", "black", "white", "pink", "brown", "purple", "gray"]
THINGS = ["hat", "book", "bike", "lamp", "chair", "bag", "cup", "coat", "kite", "boat"]
CITIES = ["Paris", "London", "Rome", "Berlin", "Tokyo", "Boston", "Madrid", "Sydney", "Chicago", "Vienna"]
TRAIN_EXAMPLES, EVAL_EXAMPLES = 4000, 500


def right_word(completion: Any, answer: str, parser: Any) -> float:
    words = re.findall(r"\w+", (parser.parse_answer(completion) or "").lower())
    return 1 / len(words) if answer.lower() in words else 0.0


def load_environment() -> Any:
    rng = random.Random(0)
    examples = []  # no sentence appears twice, so eval examples are unseen
    for name, color, thing, city in rng.sample(
        list(product(NAMES, COLORS, THINGS, CITIES)), TRAIN_EXAMPLES + EVAL_EXAMPLES
    ):
        question, answer = rng.choice([("Who was it?", name), ("What color was it?", color), ("Where was it?", city)])
        examples.append({"question": f"{name} bought a {color} {thing} in {city}. {question}", "answer": answer})
    return vf.SingleTurnEnv(
        dataset=Dataset.from_list(examples[:TRAIN_EXAMPLES]),
        eval_dataset=Dataset.from_list(examples[TRAIN_EXAMPLES:]),
        system_prompt=SYSTEM_PROMPT,
        rubric=vf.Rubric(funcs=[right_word]),
    )
