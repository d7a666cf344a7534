"""Defines what a step minimises: the loss, any KL penalty and entropy bonus, and the rule that averages them."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from rl_core.config.training import Loss
from rl_core.errors import InputError
from rl_core.plugins import Need, bind, declared_by
from trainer.losses import LossBatch

KL_WEIGHT_CAP = 2.0  # as the PPO losses' default


class Objective:
    """Joins a loss function with the [loss] settings of the config."""

    def __init__(self, function: Callable[..., Any], settings: Loss, max_tokens: int) -> None:
        self._function = bind("loss", function, settings.args)
        self._settings = settings
        self._max_tokens = max_tokens
        self.declared = declared_by(function)
        self.average = settings.average or self.declared.average

        self.needs: set[Need] = set(self.declared.needs)
        if settings.kl_weight:
            self.needs.add("ref_logprobs")
        if settings.entropy_weight:
            self.needs.add("entropy")
        has_penalty = bool(settings.kl_weight or settings.entropy_weight)  # which also acts where advantages are 0
        self.zero_on_flat = self.declared.zero_on_flat and not has_penalty

    def __call__(self, batch: LossBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns each token's loss as [rollouts, tokens], and each metric's sum and count."""
        losses, metrics = _checked(self._function(batch), batch.mask)
        if self._settings.kl_weight:
            kl = _kl(batch)
            losses = losses + self._settings.kl_weight * kl
            metrics = metrics | {"kl": kl}
        if self._settings.entropy_weight:
            losses = losses - self._settings.entropy_weight * batch.entropy
        return losses, {name: _sum_and_count(name, value, batch.mask) for name, value in metrics.items()}

    def describe(self, advantage: str | None = None) -> str:
        flat = "skipped" if self.zero_on_flat else "trained"
        return f'average "{self.average}", advantage "{advantage or self.declared.advantage}", flat groups {flat}'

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


def _checked(result: Any, mask: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """Splits what a loss has returned into its values and its metrics, or says what is wrong with it."""
    has_metrics = isinstance(result, tuple) and len(result) == 2
    losses, metrics = result if has_metrics else (result, {})
    if isinstance(losses, Tensor) and losses.shape == mask.shape and isinstance(metrics, dict):
        return losses, metrics
    returned = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
    raise InputError(
        f"the loss must return one value a token, of shape {list(mask.shape)} here, or that and a dict "
        f"of metrics. It returned {returned}. Leave masking and averaging to the trainer."
    )


def _kl(batch: LossBatch) -> Tensor:
    """Estimates KL(policy || reference) for each token, by Schulman's k3.

    The tokens come from the sampler and not from the policy. So k3 gets the importance weight policy / sampler,
    which makes both its mean and its gradient those of the KL.
    """
    assert batch.ref_logprobs is not None
    log_ratio = (batch.ref_logprobs - batch.logprobs).clamp(-20, 20)
    sampler_to_old = (batch.old_logprobs - batch.sampler_logprobs).exp().clamp(max=KL_WEIGHT_CAP)
    weighted_k3 = (log_ratio.expm1() - log_ratio) * sampler_to_old
    old_to_policy = (batch.logprobs - batch.old_logprobs).clamp(-20, 20).exp()
    return weighted_k3 * old_to_policy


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
