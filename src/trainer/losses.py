"""Losses: plain functions from per-token logprobs to one value a token. The trainer masks and averages."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from pydantic import PositiveFloat, TypeAdapter, ValidationError
from torch import Tensor

from rl_core.errors import InputError, suggest


@dataclass(frozen=True)
class LossBatch:
    """A micro-batch of whole rollouts. A row holds one rollout's sampled tokens, padded with zeros."""

    # [rollouts, tokens]
    logprobs: Tensor  # with gradient
    old_logprobs: Tensor  # the trainer's, before this step's update
    sampler_logprobs: Tensor
    advantages: Tensor
    mask: Tensor  # true at a real token
    token_ids: Tensor
    turn_ids: Tensor
    staleness: Tensor
    entropy: Tensor
    # [rollouts]
    rewards: Tensor
    truncated: Tensor
    group_ids: Tensor

    step: int


Function = TypeVar("Function", bound=Callable[..., Tensor])


def loss(*, zero_on_flat: bool = False) -> Callable[[Function], Function]:
    """With `zero_on_flat`, a loss declares that it is 0 wherever the advantages are, so flat groups can be skipped."""

    def declare(function: Function) -> Function:
        function.zero_on_flat = zero_on_flat  # type: ignore[attr-defined]
        return function

    return declare


@loss(zero_on_flat=True)
def grpo(
    batch: LossBatch, clip_low: PositiveFloat = 0.2, clip_high: PositiveFloat = 0.2, weight_cap: PositiveFloat = 2.0
) -> Tensor:
    """PPO's clipped objective, weighted to correct for a sampler that lags or differs numerically."""
    ratio = _ratio(batch.logprobs, batch.old_logprobs)
    weight = _ratio(batch.old_logprobs, batch.sampler_logprobs).clamp(max=weight_cap)
    clipped = ratio.clamp(1 - clip_low, 1 + clip_high)
    return -weight * torch.minimum(ratio * batch.advantages, clipped * batch.advantages)


def _ratio(logprobs: Tensor, other: Tensor) -> Tensor:
    return (logprobs - other).clamp(-20, 20).exp()  # unclamped, an overflow makes the gradient NaN


@dataclass(frozen=True)
class Loss:
    function: Callable[[LossBatch], Tensor]
    zero_on_flat: bool


def bind(function: Callable[..., Tensor], args: dict[str, Any]) -> Loss:
    """The loss with the config's `loss.args` filled in, after checking them against its signature."""
    _, *keywords = inspect.signature(function).parameters.values()
    kinds = {keyword.name: keyword.annotation for keyword in keywords}
    for name, value in args.items():
        if name not in kinds:
            raise InputError(f'loss.args: {function.__name__} has no argument "{name}". {suggest(name, kinds)}')
        try:
            TypeAdapter(kinds[name]).validate_python(value, strict=True)
        except ValidationError as error:
            raise InputError(f"loss.args.{name} = {value!r}: {error.errors()[0]['msg']}.") from None
    return Loss(partial(function, **args), getattr(function, "zero_on_flat", False))
