"""An environment that a tiny random model can learn: it is rewarded for writing letters."""

import random
from typing import Any

import verifiers as vf
from datasets import Dataset


def letters(completion: Any) -> float:
    return sum(each.isascii() and each.isalpha() for each in completion[-1]["content"]) / 12


def noise(completion: Any) -> float:
    return random.random()


def load_environment(random_reward: bool = False) -> Any:
    """A random model with a real vocabulary writes no letters. A random reward still makes every group train."""
    dataset = Dataset.from_list([{"question": f"Example {number}"} for number in range(500)])
    return vf.SingleTurnEnv(dataset=dataset, rubric=vf.Rubric(funcs=[noise if random_reward else letters]))
