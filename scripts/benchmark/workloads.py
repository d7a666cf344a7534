"""A workload says what is trained in a benchmark."""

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
    return {
        "model": QUICKSTART["model"],
        "seed": 0,
        "batch_size": 32,
        "rollouts_per_example": 8,
        "lora": {"r": 16},
        "sampling": {"max_tokens": max_tokens},
        "max_seq_len": max_seq_len,
        "learning_rate": 1e-5,
        "max_steps": max_steps,
    }


def _stories(sentences):
    """Returns prompts of which no two begin alike, so that groups share only what the chat template puts first."""
    rng = random.Random(0)
    examples = []
    for _ in range(1000):
        story = " ".join(_sentence(rng) for _ in range(sentences))
        examples.append({"prompt": [{"role": "user", "content": f"{story} Go on with it."}], "answer": ""})
    return examples


def _sentence(rng):
    name = rng.choice(one_word.NAMES)
    animal = rng.choice(one_word.ANIMALS)
    city = rng.choice(one_word.CITIES)
    day = rng.choice(one_word.DAYS)
    return f"{name} saw a {animal} in {city} on {day}."


def _examples_of(environment):
    return environment.get_dataset().select_columns(["prompt", "answer"]).to_list()


def short():
    config = _config(max_tokens=16, max_seq_len=128, max_steps=16)
    return Workload(config, _stories(sentences=5), trl_micro_batch=8)


def long():
    config = _config(max_tokens=32, max_seq_len=704, max_steps=8)
    return Workload(config, _stories(sentences=63), trl_micro_batch=2)


def grade_school(data_dir):
    config = _config(max_tokens=128, max_seq_len=512, max_steps=8)
    return Workload(config, _examples_of(gsm8k.load_environment(data_dir)), trl_micro_batch=4)


def quickstart():
    """TRL needs a learning rate, so both frameworks get the same one."""
    return Workload(QUICKSTART | {"learning_rate": 3e-4}, _examples_of(one_word.load_environment()), trl_micro_batch=16)
