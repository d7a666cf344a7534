"""Measures each step of the trainer, and notices a gradient that is missing or not finite."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from rl_core.errors import RunError
from rl_core.events import Reporter
from rl_core.messages import Metrics
from trainer.distributed import max_over_ranks
from trainer.oom import peak_bytes
from trainer.tokens.batch import TokenBatch

MAX_NON_FINITE_STEPS = 3  # in a row


class StepMeter:
    """Keeps the clocks of the current step, and turns them into its metrics."""

    def __init__(self, device: torch.device, peak_flops: float, reporter: Reporter) -> None:
        """`peak_flops` is what one rank's device can do in a second."""
        self._device = device
        self._peak_flops = peak_flops
        self._reporter = reporter
        self._wait_began = 0.0
        self._step_began = 0.0
        self._optimizer_seconds = 0.0
        self._non_finite_steps = 0

    def start_waiting(self) -> None:
        self._wait_began = time.monotonic()

    def start_step(self) -> None:
        self._step_began = time.monotonic()
        self._optimizer_seconds = 0.0

    @contextmanager
    def timing_optimizer(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._optimizer_seconds += time.monotonic() - began

    def check_gradient(self, tokens: TokenBatch, grad_norms: list[float]) -> None:
        """Warns of a step that could not learn, and ends the run when too many in a row were not finite."""
        step = tokens.step
        if not any(grad_norms) and tokens.per_token["advantages"].any():
            text = f"step {step}: some advantages are not 0, but the loss gives no gradient."
            self._reporter.warn(text, topic="no gradient")

        if all(map(math.isfinite, grad_norms)):
            self._non_finite_steps = 0
            return
        self._non_finite_steps += 1
        if self._non_finite_steps >= MAX_NON_FINITE_STEPS:
            raise RunError(f"the gradient was not finite {MAX_NON_FINITE_STEPS} steps in a row. Lower learning_rate.")
        self._reporter.warn(f"step {step}: a gradient is not finite, so its update is skipped.")

    def metrics(self, tokens: TokenBatch, grad_norms: list[float]) -> Metrics:
        """Every rank must call it."""
        seconds = time.monotonic() - self._step_began
        return {
            "grad_norm": sum(grad_norms) / len(grad_norms),
            "updates/non_finite": sum(not math.isfinite(norm) for norm in grad_norms),
            "time/trainer_waited": self._step_began - self._wait_began,
            "time/train": seconds,
            "time/gradient": seconds - self._optimizer_seconds,
            "time/optimizer": self._optimizer_seconds,
            "speed/trained": tokens.trained / seconds,
            "speed/mfu": tokens.flops / seconds / self._peak_flops / dist.get_world_size(),
            "memory/trainer": max_over_ranks(peak_bytes(self._device)) / 2**30,
        }
