"""Checks what a loss has returned, and prepares its metrics for an average over micro-batches and ranks."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from rl_core.errors import InputError

MetricSums = dict[str, Tensor]  # each metric's sum and count


def split_result(result: Any, mask: Tensor, function: str = "the loss") -> tuple[Tensor, dict[str, Any]]:
    """Splits what a loss has returned into its values and its metrics, or says what is wrong with it."""
    has_metrics = isinstance(result, tuple) and len(result) == 2
    losses, metrics = result if has_metrics else (result, {})
    if isinstance(losses, Tensor) and losses.shape == mask.shape and isinstance(metrics, dict):
        return losses, metrics
    returned = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
    raise InputError(
        f"{function} must return one value a token, of shape {list(mask.shape)} here, or that and a dict "
        f"of metrics. It returned {returned}. Leave masking and averaging to the trainer."
    )


def metric_sums(metrics: dict[str, Any], mask: Tensor) -> MetricSums:
    return {name: _sum_and_count(name, value, mask) for name, value in metrics.items()}


def _sum_and_count(name: str, value: Any, mask: Tensor) -> Tensor:
    """A value for each token or each rollout is averaged over those. One number stands for the micro-batch's tokens."""
    if isinstance(value, Tensor):
        value = value.detach().float()
    elif isinstance(value, Real):
        value = mask.new_full((), float(value), dtype=torch.float32)
    else:
        raise InputError(f'the loss\'s metric "{name}" must be a tensor or a number, not {type(value).__name__}.')

    rollouts = len(mask)
    if value.shape in (mask.shape, ()):
        return torch.stack([value.where(mask, 0).sum(), mask.sum()])
    if value.shape in ((rollouts,), (rollouts, 1)):
        return torch.stack([value.sum(), value.new_full((), rollouts)])
    raise InputError(
        f'the loss\'s metric "{name}" has shape {list(value.shape)}. '
        f"Give it one value a token {list(mask.shape)}, one a rollout, or a single number."
    )
