"""Defines what a loss is given, and what it may declare."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import wraps
from typing import Any, get_args

from torch import Tensor

from rl_core.plugins import Average, LossDeclaration, Need


@dataclass(frozen=True)
class LossBatch:
    """Holds a micro-batch of whole rollouts. A row holds one rollout's sampled tokens, padded with zeros."""

    # [rollouts, tokens]
    logprobs: Tensor  # with gradient
    old_logprobs: Tensor  # the trainer's, before this step's first update
    sampler_logprobs: Tensor
    advantages: Tensor
    mask: Tensor  # true at a real token
    token_ids: Tensor
    turn_ids: Tensor
    staleness: Tensor
    entropy: Tensor  # with gradient only if `needs` names it
    # [rollouts]
    rewards: Tensor
    truncated: Tensor
    group_ids: Tensor

    step: int
    ref_logprobs: Tensor | None = None  # [rollouts, tokens], the base model's. Only if `needs` names it


def loss(
    function: Callable[..., Any] | None = None,
    *,
    average: Average = "token",
    advantage: str = "grpo",
    needs: Need | Collection[Need] = (),
    zero_on_flat: bool = False,
) -> Any:
    """Declares a loss's default averaging and advantage, and the costly inputs that it needs.

    `zero_on_flat` says that it is 0 wherever the advantages are, so that flat groups can be skipped.
    """
    wanted = frozenset([needs] if isinstance(needs, str) else needs)
    _check_choice("average", average, get_args(Average))
    for need in wanted:
        _check_choice("needs", need, get_args(Need))
    if not isinstance(advantage, str):
        raise ValueError('@loss: advantage must be a name, such as "mean" or "file.py:function".')

    def declare(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def copy(*arguments: Any, **keywords: Any) -> Any:  # one function may be declared in several ways
            return function(*arguments, **keywords)

        copy.declared = LossDeclaration(average, advantage, wanted, zero_on_flat)  # type: ignore[attr-defined]
        return copy

    return declare(function) if function else declare


def _check_choice(key: str, value: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"@loss: {key} cannot be {value!r}. Choose from: {', '.join(allowed)}.")
