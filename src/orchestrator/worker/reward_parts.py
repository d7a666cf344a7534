"""Turns a reward function's result, or its exception, into a RewardPart. Both kinds of environment use this."""

import math
from collections.abc import Iterable
from typing import Any

from orchestrator.worker.blame import describe
from orchestrator.worker.protocol import RewardPart
from orchestrator.worker.runner import Warn


def as_reward(value: Any) -> float | None:
    """Returns a function's result as a finite number, or raises. None means that the function does not apply."""
    if value is None:
        return None
    reward = float(value)
    if not math.isfinite(reward):
        raise ValueError(f"it returned {value}, not a finite number")
    return reward


def failed_part(name: str, weight: float, error: Exception, model_text: str = "") -> RewardPart:
    failure = describe(f'the reward function "{name}"', error, in_reward=True, model_text=model_text)
    return RewardPart(name, weight, None, failure, type(error).__name__)


def warn_of_failed_metrics(parts: Iterable[RewardPart], warn: Warn) -> None:
    """Warns of each function without weight that failed. It leaves out the error's text, so that warnings repeat."""
    for part in parts:
        if part.failure and not part.weight:
            problem = f'the reward function "{part.name}" raised {part.error_type}'
            warn(f"{problem}. It has no weight, so the reward stands.")
