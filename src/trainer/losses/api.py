"""Defines what a loss is given, and what it may declare.

The orchestrator loads an algorithm's file for its hooks, so this module does not import torch.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeAlias, get_args

from rl_core.algorithm.declaration import Average, Hook, LossDeclaration, Need
from rl_core.algorithm.models import Model, Models
from rl_core.algorithm.state import State
from rl_core.errors import InputError, suggest

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["EnvironmentBatch", "LossBatch", "LossResult", "Model", "Models", "State", "loss"]

LossResult: TypeAlias = "tuple[Tensor, dict[str, Tensor]]"  # one value a token, and metrics


class NamedValues(dict[str, "Tensor"]):
    """Is `LossBatch.values`. It explains a name that is missing."""

    def __missing__(self, name: str) -> Tensor:
        hint = suggest(name, self) if self else "Only an algorithm with @loss(annotate=...) has or records any."
        raise InputError(f'the loss reads values["{name}"], but the batch has none of that name. {hint}')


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
    values: Mapping[str, Tensor] = field(default_factory=NamedValues)  # each is [rollouts, tokens], from `annotate`
    state: Mapping[str, Any] = field(default_factory=dict)  # as `before_step` and `after_step` have left it


@dataclass(frozen=True)
class EnvironmentBatch:
    """Holds the tokens that the environment wrote between the model's turns. A row is one rollout, and may be empty."""

    # [rollouts, tokens]
    logprobs: Tensor  # with gradient, at temperature 1
    mask: Tensor  # true at a real token
    token_ids: Tensor
    turn_ids: Tensor  # of the model's turn that follows
    from_tool: Tensor  # false where the environment spoke as the user
    # [rollouts]
    rewards: Tensor

    step: int
    state: Mapping[str, Any] = field(default_factory=dict)


def loss(
    function: Callable[..., Any] | None = None,
    *,
    average: Average = "token",
    advantage: str | Hook = "grpo",
    needs: Need | Collection[Need] = (),
    zero_on_flat: bool = False,
    needs_reward: bool | None = None,
    annotate: Hook | None = None,
    on_environment: Hook | None = None,
    before_step: Hook | None = None,
    after_step: Hook | None = None,
) -> Any:
    """Declares a loss's default averaging and advantage, the costly inputs that it needs, and its hooks.

    `zero_on_flat` says that it is 0 wherever the advantages are, so that flat groups can be skipped.
    `needs_reward` is true unless the advantage is "none".
    """
    wanted = frozenset([needs] if isinstance(needs, str) else needs)
    _check_choice("average", average, get_args(Average))
    for need in wanted:
        _check_choice("needs", need, get_args(Need))
    if not (isinstance(advantage, str) or callable(advantage)):
        raise ValueError('@loss: advantage must be a function, or a name such as "mean", "none" or "file.py:function".')
    hooks = {
        "annotate": annotate,
        "on_environment": on_environment,
        "before_step": before_step,
        "after_step": after_step,
    }
    for name, hook in hooks.items():
        if hook is not None and not callable(hook):
            raise ValueError(f"@loss: {name} must be a function, and not {hook!r}.")
    if needs_reward is None:
        needs_reward = advantage != "none"
    declaration = LossDeclaration(average, advantage, wanted, zero_on_flat, needs_reward, **hooks)

    def declare(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def copy(*arguments: Any, **keywords: Any) -> Any:  # one function may be declared in several ways
            return function(*arguments, **keywords)

        copy.declared = declaration  # type: ignore[attr-defined]
        return copy

    return declare(function) if function else declare


def _check_choice(key: str, value: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"@loss: {key} cannot be {value!r}. Choose from: {', '.join(allowed)}.")
