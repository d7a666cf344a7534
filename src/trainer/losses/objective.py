"""Defines what a step minimises: the loss, any KL penalty and entropy bonus, and the rule that averages them."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Literal

import torch
from torch import Tensor

from rl_core.algorithm.declaration import Need, bind_algorithm, declared_by
from rl_core.algorithm.state import State, checked_state
from rl_core.config.training import Loss
from rl_core.errors import InputError
from trainer.losses import EnvironmentBatch, LossBatch
from trainer.losses.builtin import kl_to_reference
from trainer.losses.results import MetricSums, metric_sums, split_result

StepHook = Literal["before_step", "after_step"]


class Objective:
    """Joins a loss function and its hooks with the [loss] settings of the config, and holds their state."""

    def __init__(self, function: Callable[..., Any], settings: Loss, max_tokens: int, label: str = "") -> None:
        """`label` names the environment, if the algorithm is that one's own."""
        self.functions = bind_algorithm(function, settings.args)
        self._settings = settings
        self._max_tokens = max_tokens
        self.label = label
        self.state: State = {}
        self.declared = declared_by(function)
        self.average = settings.average or self.declared.average

        self.needs: set[Need] = set(self.declared.needs)
        if settings.kl_weight and "teacher_rollouts" in self.needs:
            raise InputError(
                "loss.kl_weight estimates the KL from the policy's own samples, and these are a teacher's."
            )
        if settings.kl_weight:
            self.needs.add("ref_logprobs")
        if settings.entropy_weight:
            self.needs.add("entropy")
        # These also act where the advantages are 0.
        has_other_terms = bool(settings.kl_weight or settings.entropy_weight or self.declared.on_environment)
        # `after_step` must see every group, and the pass for `before_step` has computed them all.
        must_compute_all = bool(self.declared.after_step and not self.declared.before_step)
        self.zero_on_flat = self.declared.zero_on_flat and not has_other_terms and not must_compute_all

    def __call__(self, batch: LossBatch) -> tuple[Tensor, MetricSums]:
        """Returns each token's loss as [rollouts, tokens], and each metric's sum and count."""
        batch = replace(batch, state=MappingProxyType(self.state))
        losses, metrics = split_result(self.functions["loss"](batch), batch.mask)
        if self._settings.kl_weight:
            kl = kl_to_reference(batch)
            losses = losses + self._settings.kl_weight * kl
            metrics = metrics | {"kl": kl}
        if self._settings.entropy_weight:
            losses = losses - self._settings.entropy_weight * batch.entropy
        return losses, metric_sums(metrics, batch.mask)

    def on_environment(self, batch: EnvironmentBatch) -> tuple[Tensor, MetricSums]:
        """Does the same for the tokens that the environment wrote."""
        batch = replace(batch, state=MappingProxyType(self.state))
        losses, metrics = split_result(self.functions["on_environment"](batch), batch.mask, "on_environment")
        return losses, metric_sums(metrics, batch.mask)

    @torch.no_grad()
    def run_hook(self, hook: StepHook, whole_batch: LossBatch) -> None:
        """Lets the hook change the state. A step's record keeps the state from before, so it works on a copy."""
        state = copy.deepcopy(self.state)
        returned = self.functions[hook](replace(whole_batch, state=state), state)
        if returned is not None and returned is not state:
            raise InputError(f'{hook} must return nothing, and change the state instead: state["NAME"] = VALUE')
        self.state = checked_state(state, hook)

    def metric_name(self, kind: str, name: str) -> str:
        return "/".join(filter(None, [kind, self.label, name]))

    def describe(self, advantage: str | None = None) -> str:
        flat = "skipped" if self.zero_on_flat else "trained"
        return f'average "{self.average}", advantage "{advantage or self.declared.advantage_name}", flat groups {flat}'

    def weights(self, lengths: Tensor, group_ids: Tensor) -> Tensor:
        """Returns, for each rollout of the whole batch, what one of its tokens weighs in the average."""
        lengths = lengths.double()
        rollouts = len(lengths)
        tokens_in_group = torch.bincount(group_ids, lengths)
        divisors: dict[str, Tensor | int] = {
            "token": lengths.sum(),  # every token counts the same
            "rollout": rollouts * lengths,  # every rollout counts the same
            "example": len(tokens_in_group) * tokens_in_group[group_ids],  # every group counts the same
            "constant": rollouts * self._max_tokens,  # no length changes any weight
        }
        return torch.ones_like(lengths) / divisors[self.average]


def needs_of(objectives: Sequence[Objective]) -> set[Need]:
    return {need for objective in objectives for need in objective.needs}
