"""What is trained in each benchmark."""

import random
import tomllib
from dataclasses import dataclass
from pathlib import Path

from rl_envs import gsm8k, one_word

QUICKSTART = tomllib.loads((Path(__file__).parents[2] / "configs/quickstart.toml").read_text()) | {"seed": 0}


@dataclass
class Workload:
    config: dict  # Tercet's. Without an environment, the reward is noise
    examples: list[dict]
    trl_micro_batch: int  # rollouts. About 1,000 tokens suit a CPU best


def _config(max_tokens, max_seq_len, max_steps):
    shared = {"model": QUICKSTART["model"], "seed": 0, "batch_size": 32, "rollouts_per_example": 8, "lora": {"r": 16}}
    lengths = {"sampling": {"max_tokens": max_tokens}, "max_seq_len": max_seq_len}
    return shared | lengths | {"learning_rate": 1e-5, "max_steps": max_steps}


def _stories(sentences):
    """No two begin alike, so groups share only what the chat template puts first."""
    rng, words = random.Random(0), (one_word.NAMES, one_word.ANIMALS, one_word.CITIES, one_word.DAYS)
    texts = (
        " ".join("{} saw a {} in {} on {}.".format(*map(rng.choice, words)) for _ in range(sentences))
        for _ in range(1000)
    )
    return [{"prompt": [{"role": "user", "content": f"{text} Go on with it."}], "answer": ""} for text in texts]


def _examples_of(environment):
    return environment.get_dataset().select_columns(["prompt", "answer"]).to_list()


def short():
    return Workload(_config(16, 128, 16), _stories(5), 8)


def long():
    return Workload(_config(32, 704, 8), _stories(63), 2)


def grade_school(data_dir):
    return Workload(_config(128, 512, 8), _examples_of(gsm8k.load_environment(data_dir)), 4)


def quickstart():
    return Workload(QUICKSTART, _examples_of(one_word.load_environment()), 16)
