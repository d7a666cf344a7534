"""Both frameworks use these rewards in the benchmarks. Tercet also loads this file as an environment."""

import json
import zlib
from pathlib import Path


def noise(completion, answer):
    """Returns a hash of the reply. It varies, so no group is skipped, and teaches nothing, so lengths stay the same."""
    return zlib.crc32(completion[-1]["content"].encode()) / 2**32


def right_word(completion, answer):
    word = completion[-1]["content"].strip().removesuffix(".")
    return float(word.lower() == answer.lower())


def read_examples(path):
    from datasets import Dataset

    return Dataset.from_list(json.loads(Path(path).read_text()))


def load_environment(examples):
    import verifiers as vf  # late, so that TRL's start-up does not pay for it

    return vf.SingleTurnEnv(dataset=read_examples(examples), rubric=vf.Rubric(funcs=[noise]))
