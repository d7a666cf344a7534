"""AdamW with clipping, warm-up and decay."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from rl_core.config import Optimizer


def learning_rate_at(step: int, peak: float, max_steps: int, settings: Optimizer) -> float:
    """Steps count from 1. Decay would reach 0 one step after the last, so that every step trains."""
    if step <= settings.warmup_steps:
        return peak * step / settings.warmup_steps
    done = (step - 1 - settings.warmup_steps) / (max_steps - settings.warmup_steps)
    return peak * {"none": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.decay]


class AdamW:
    def __init__(self, parameters: Iterable[nn.Parameter], settings: Optimizer) -> None:
        self._parameters, self._max_norm = list(parameters), settings.max_grad_norm
        betas = settings.betas[0], settings.betas[1]
        self._adam = torch.optim.AdamW(self._parameters, betas=betas, weight_decay=settings.weight_decay, fused=True)

    def update(self, learning_rate: float) -> float:
        """Applies and clears the gradient, and returns its norm before clipping.

        No gradient, or one that is not finite, changes nothing: not even momentum or weight decay.
        """
        norm = 0.0
        if any(parameter.grad is not None for parameter in self._parameters):
            sharded = nn.utils.clip_grad_norm_(self._parameters, self._max_norm, foreach=True)
            norm = sharded.full_tensor().item()  # type: ignore[attr-defined]
        if 0 < norm < math.inf:
            self._adam.param_groups[0]["lr"] = learning_rate
            self._adam.step()
        self._adam.zero_grad()
        return norm
