"""This is a verifiers environment: examples, and functions that score a completion. It asks for sums."""

import random
import re
from typing import Any

import verifiers as vf
from datasets import Dataset


def correct(completion: Any, answer: str, parser: Any) -> float:
    """A reward function takes, by name, any of: prompt, completion, answer, info, state and parser."""
    return float(parser.parse_answer(completion) == answer)


def brief(completion: Any) -> float:
    """Partial credit makes rollouts differ before any is right, and RL learns only from differences."""
    return 1 / (1 + len(completion[-1]["content"]) / 20)


def last_number(text: str) -> str:
    numbers = re.findall(r"\d+", text)
    return numbers[-1] if numbers else ""


def load_environment(largest: int = 20) -> Any:
    """Keywords come from `args` in the config's [[env]]."""
    pairs = [(a, b) for a in range(largest) for b in range(largest)]
    random.Random(0).shuffle(pairs)
    examples = [{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs]
    held_out = max(1, len(examples) // 10)
    parser = vf.Parser(extract_fn=last_number)
    return vf.SingleTurnEnv(
        dataset=Dataset.from_list(examples[held_out:]),
        eval_dataset=Dataset.from_list(examples[:held_out]),
        system_prompt="Answer with a number.",
        parser=parser,
        rubric=vf.Rubric(funcs=[correct, brief], weights=[0.9, 0.1], parser=parser),
    )
