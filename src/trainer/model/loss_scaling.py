"""Scales the loss in fp16, where a small gradient would round to zero: the backward pass runs on a multiple of it.

torch's GradScaler skips the update when that multiple overflows. A batch of rollouts is expensive, so we compute its
gradient again with a smaller multiple. No batch is lost, and a checkpoint need not store the scale.
"""

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import nn

from trainer.distributed import local_shard, max_over_ranks

Result = TypeVar("Result")

# These bound the weight of one token in the scaled loss. They and the factors are powers of two, which round nothing.
LARGEST, SMALLEST = 2.0**4, 2.0**-12
BACKOFF, GROWTH = 4, 2
GROWTH_INTERVAL = 50  # gradients in a row without an overflow


class NoScaling:
    """Leaves the loss as it is, since bf16 and fp32 have the range for any gradient."""

    def run(self, backward: Callable[[float], Result], token_weight: float) -> Result:
        return backward(1.0)


class LossScaler(NoScaling):
    """Finds the largest scale at which the gradient is finite. Every rank must call it, and all choose alike."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._parameters = list(parameters)
        self._scaled_weight = LARGEST
        self._finite_in_a_row = 0

    def run(self, backward: Callable[[float], Result], token_weight: float) -> Result:
        """`backward` takes the scale. `token_weight` is the most that one token weighs in the loss.

        The true gradient is left in `.grad`. If no scale makes it finite, the loss is at fault, and it stays so.
        """
        scaled_weight = self._scaled_weight
        while True:
            scale = scaled_weight * 2.0 ** -math.ceil(math.log2(token_weight))
            result = backward(scale)
            gradients = [local_shard(weight.grad) for weight in self._parameters if weight.grad is not None]
            norm = max_over_ranks(nn.utils.get_total_norm(gradients, foreach=True).item())
            if math.isfinite(norm):
                torch._foreach_div_(gradients, scale)
                self._remember(scaled_weight)
                return result
            if scaled_weight <= SMALLEST:
                return result
            scaled_weight /= BACKOFF
            for parameter in self._parameters:
                parameter.grad = None

    def _remember(self, scaled_weight: float) -> None:
        has_overflowed = scaled_weight != self._scaled_weight
        self._finite_in_a_row = 0 if has_overflowed else self._finite_in_a_row + 1
        self._scaled_weight = scaled_weight
        if self._finite_in_a_row >= GROWTH_INTERVAL:
            self._scaled_weight = min(scaled_weight * GROWTH, LARGEST)
            self._finite_in_a_row = 0
