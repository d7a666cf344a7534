"""A trial applies a whole algorithm to made-up rollouts: its hooks once, and then its loss as often as a rule asks."""

import asyncio
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from rl_core.algorithm.advantage import Estimator
from rl_core.algorithm.annotation import Annotator
from rl_core.messages import Group
from trainer.losses import EnvironmentBatch, LossBatch
from trainer.losses.api import NamedValues
from trainer.losses.made_up import MadeUpModels, example, example_groups
from trainer.losses.objective import Objective

AnyBatch = TypeVar("AnyBatch", LossBatch, EnvironmentBatch)


class Outcome(NamedTuple):
    """Holds a loss's values and gradients, each as [rollouts, tokens]. The gradients are of the real tokens' sum."""

    values: Tensor
    gradient: Tensor
    by_entropy: Tensor


class Trial:
    def __init__(self, objective: Objective) -> None:
        """Runs the hooks that come before the loss, and raises if one of them fails."""
        self.objective = objective
        self.declared = objective.declared
        self.models = MadeUpModels()
        functions = objective.functions

        groups = example_groups()
        if "annotate" in functions:
            annotator = Annotator(functions["annotate"])
            for group in groups:
                asyncio.run(annotator.annotate(group, self.models))
        self._values = _padded_values(groups)
        if "advantage" in functions:
            Estimator(self.declared.advantage_name, functions["advantage"]).assign(groups)
        if "before_step" in functions:
            objective.run_hook("before_step", self.as_trainer_gives(self.example()))

    def example(self, spread: float = 0.3, stretch: int = 1) -> LossBatch:
        """Returns the made-up batch, with the values that `annotate` has given."""
        values = {name: rows.repeat_interleave(stretch, dim=1) for name, rows in self._values.items()}
        return replace(example(spread, stretch), values=NamedValues(values))

    def apply(self, batch: LossBatch) -> Outcome:
        logprobs = batch.logprobs.clone().requires_grad_()
        entropy = batch.entropy.clone().requires_grad_()
        values, _ = self.objective(replace(self.as_trainer_gives(batch), logprobs=logprobs, entropy=entropy))
        total = values[batch.mask].sum() + 0 * (logprobs.sum() + entropy.sum())
        return Outcome(values.detach(), *torch.autograd.grad(total, [logprobs, entropy]))

    def environment_gradient(self, batch: EnvironmentBatch) -> Tensor:
        """Returns the gradient of `on_environment` by the real tokens' logprobs, end to end."""
        logprobs = batch.logprobs.clone().requires_grad_()
        values, _ = self.objective.on_environment(replace(batch, logprobs=logprobs))
        (gradient,) = torch.autograd.grad(values[batch.mask].sum() + 0 * logprobs.sum(), logprobs)
        return gradient[batch.mask]

    def as_trainer_gives(self, batch: LossBatch) -> LossBatch:
        return batch if "ref_logprobs" in self.objective.needs else replace(batch, ref_logprobs=None)


def changed(batch: AnyBatch, change: Callable[[Tensor], Tensor]) -> AnyBatch:
    """Applies `change` to each of the batch's tensors."""
    contents = {each.name: getattr(batch, each.name) for each in fields(batch)}
    changes: dict[str, Any] = {name: change(value) for name, value in contents.items() if isinstance(value, Tensor)}
    if isinstance(batch, LossBatch):
        changes["values"] = NamedValues({name: change(rows) for name, rows in batch.values.items()})
    return replace(batch, **changes)


def _padded_values(groups: list[Group]) -> dict[str, Tensor]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    names = {name for rollout in rollouts for name in rollout.turns[0].values}
    padded = {name: torch.zeros(example().mask.shape) for name in names}
    for row, rollout in enumerate(rollouts):
        for name in rollout.turns[0].values:
            values = [value for turn in rollout.turns for value in turn.values[name]]
            padded[name][row, : len(values)] = torch.tensor(values)
    return padded
