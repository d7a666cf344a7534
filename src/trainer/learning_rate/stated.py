"""A stated learning rate is known before the run starts: a peak rate, times any warm-up and decay."""

import math
from typing import Protocol

from rl_core.config import Optimizer
from rl_core.messages import Metrics, TrainBatch


class LearningRate(Protocol):
    """Says what the trainer's loop needs from a learning rate. Every rank must call both methods."""

    peak: float  # the latest step's rate, before warm-up and decay. A checkpoint keeps it

    def begin_step(self, step: int) -> float:
        """Returns the rate for this step's updates."""

    def end_step(self, batch: TrainBatch) -> Metrics:
        """Returns the step's metrics. Before that, it may change the size of the update that the step has made."""


def schedule_factor(step: int, max_steps: int, settings: Optimizer) -> float:
    """Returns the share of the peak rate that a step takes.

    Steps count from 1. Decay would reach 0 one step after the last, so that every step trains.
    """
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / (max_steps - settings.warmup_steps)
    factors = {
        "none": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return factors[settings.decay]


class StatedRate:
    """Gives each step the rate that the config states for it."""

    def __init__(self, peaks: list[float], max_steps: int, settings: Optimizer) -> None:
        """`peaks` has a rate for each step. Its last one holds for all later steps."""
        self._peaks = peaks
        self._max_steps = max_steps
        self._settings = settings
        self._rate = 0.0
        self.peak = peaks[0]

    def begin_step(self, step: int) -> float:
        self.peak = self._peaks[min(step, len(self._peaks)) - 1]
        self._rate = self.peak * schedule_factor(step, self._max_steps, self._settings)
        return self._rate

    def end_step(self, batch: TrainBatch) -> Metrics:
        return {"learning_rate": self._rate}
