"""The benchmarks' rewards, which both frameworks use, and the environment that gives them to Tercet."""

import json
import zlib
from pathlib import Path


def noise(completion, answer):
    """It always varies, so no group is skipped, and it teaches nothing, so lengths stay as they are."""
    return zlib.crc32(completion[-1]["content"].encode()) / 2**32


def right_word(completion, answer):
    return float(completion[-1]["content"].strip().removesuffix(".").lower() == answer.lower())


def read_examples(path):
    from datasets import Dataset

    return Dataset.from_list(json.loads(Path(path).read_text()))


def load_environment(examples):
    import verifiers as vf  # late, so that TRL's start-up does not pay for it

    return vf.SingleTurnEnv(dataset=read_examples(examples), rubric=vf.Rubric(funcs=[noise]))
