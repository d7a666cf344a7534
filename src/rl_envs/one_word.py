"""In the quickstart's task, the model reads a sentence and answers a question about it with the one right word.

One worked example makes a small model answer that way now and then, which is all that RL needs to start from.
"""

import random
from itertools import product
from typing import Any

import verifiers as vf
from datasets import Dataset

from rl_envs._grading.texts import is_same

WORKED_EXAMPLE = [
    {"role": "user", "content": "I ate figs. Which fruit?"},
    {"role": "assistant", "content": "figs"},
]
NAMES = ["Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Julia", "Leo", "Maria", "Paul"]
ANIMALS = ["dog", "cat", "horse", "cow", "fox", "bear", "duck", "pig", "lion", "goat"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
CITIES = ["Paris", "London", "Rome", "Berlin", "Tokyo", "Boston", "Madrid", "Sydney", "Chicago", "Vienna"]
TRAIN_EXAMPLES = 4000
EVAL_EXAMPLES = 500


def right_word(completion: Any, answer: str, parser: Any) -> float:
    return float(is_same(parser.parse_answer(completion) or "", answer))


def load_environment() -> Any:
    rng = random.Random(0)
    # No sentence is drawn twice, so the eval examples are unseen.
    sentences = rng.sample(list(product(NAMES, ANIMALS, CITIES, DAYS)), TRAIN_EXAMPLES + EVAL_EXAMPLES)
    examples = []
    for name, animal, city, day in sentences:
        kind, answer = rng.choice([("person", name), ("city", city), ("day", day)])
        examples.append({"question": f"{name} saw a {animal} in {city} on {day}. Which {kind}?", "answer": answer})
    return vf.SingleTurnEnv(
        dataset=Dataset.from_list(examples[:TRAIN_EXAMPLES]),
        eval_dataset=Dataset.from_list(examples[TRAIN_EXAMPLES:]),
        system_prompt="Be brief.",
        few_shot=WORKED_EXAMPLE,
        rubric=vf.Rubric(funcs=[right_word]),
    )
