"""This environment rewards writing letters, which even a tiny random model can learn."""

import random
from typing import Any

import verifiers as vf
from datasets import Dataset

MAX_TOKENS = 12  # of a reply in the checks, where a token is one byte


def letters(completion: Any) -> float:
    reply = completion[-1]["content"]
    written = [character for character in reply if character.isascii() and character.isalpha()]
    return len(written) / MAX_TOKENS


def noise(completion: Any) -> float:
    return random.random()


def load_environment(random_reward: bool = False) -> Any:
    """A random model with a real vocabulary writes no letters. A random reward still makes every group train."""
    dataset = Dataset.from_list([{"question": f"Example {number}"} for number in range(500)])
    reward = noise if random_reward else letters
    return vf.SingleTurnEnv(dataset=dataset, rubric=vf.Rubric(funcs=[reward]))
