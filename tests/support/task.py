"""An environment that a tiny random model can learn, with faults to order. It is rewarded for writing letters."""

import asyncio
import os
from itertools import count
from pathlib import Path

import verifiers as vf
from datasets import Dataset


def load_environment(seconds=0.0, slow_rollouts=0, flat_rollouts=0, fail_every=0, secret=None, copy_secret_to=None):
    """The first `slow_rollouts` take 50 times `seconds` to score, and the first `flat_rollouts` all score 0."""
    if secret and secret not in os.environ:
        raise ValueError(f"{secret} is not set")
    if copy_secret_to:
        Path(copy_secret_to).write_text(os.environ[secret])
    calls = count()

    async def letters(completion):
        call, text = next(calls), completion[-1]["content"]
        if secret and call == 1:
            print("my key is", os.environ[secret])
            raise ValueError(f"the key {os.environ[secret]} was refused")
        if fail_every and call % fail_every == 0:
            raise KeyError("no such grade")
        await asyncio.sleep(seconds * (50 if call < slow_rollouts else 1))
        print("graded", flush=True)
        return 0.0 if call < flat_rollouts else sum(each.isascii() and each.isalpha() for each in text) / 12

    dataset = Dataset.from_list([{"question": f"Example {number}"} for number in range(500)])
    return vf.SingleTurnEnv(dataset=dataset, rubric=vf.Rubric(funcs=[letters]))
