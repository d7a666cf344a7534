"""What a step minimises: the loss with its args, any KL penalty and entropy bonus, and the rule that averages them."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from rl_core.config.schema import Loss
from rl_core.errors import InputError
from rl_core.plugins import Need, bind, declared_by
from trainer.losses import LossBatch

KL_WEIGHT_CAP = 2.0  # as the PPO losses' default


class Objective:
    def __init__(self, function: Callable[..., Any], settings: Loss, max_tokens: int) -> None:
        self._function, self._settings, self._max_tokens = bind("loss", function, settings.args), settings, max_tokens
        self.declared = declared_by(function)
        self.average = settings.average or self.declared.average
        extras: dict[Need, float] = {"ref_logprobs": settings.kl_weight, "entropy": settings.entropy_weight}
        self.needs = self.declared.needs | {need for need, weight in extras.items() if weight}
        self.zero_on_flat = self.declared.zero_on_flat and not any(extras.values())

    def __call__(self, batch: LossBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """One value a token, and each metric's sum and count."""
        result = self._function(batch)
        values, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not (isinstance(values, Tensor) and values.shape == batch.mask.shape and isinstance(metrics, dict)):
            found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise InputError(
                f"the loss must return one value a token, of shape {list(batch.mask.shape)} here, or that and a dict "
                f"of metrics. It returned {found}. Leave masking and averaging to the trainer."
            )
        if self._settings.kl_weight:
            kl = _kl(batch)
            values, metrics = values + self._settings.kl_weight * kl, metrics | {"kl": kl}
        if self._settings.entropy_weight:
            values = values - self._settings.entropy_weight * batch.entropy
        return values, {name: _tally(name, value, batch.mask) for name, value in metrics.items()}

    def describe(self, advantage: str | None = None) -> str:
        flat = "skipped" if self.zero_on_flat else "trained"
        return f'average "{self.average}", advantage "{advantage or self.declared.advantage}", flat groups {flat}'

    def weights(self, lengths: Tensor, group_ids: Tensor) -> Tensor:
        """For each rollout of the whole batch, what one of its tokens weighs in the average."""
        lengths, in_group = lengths.double(), torch.bincount(group_ids, lengths.double())
        divisors: dict[str, Tensor | int] = {
            "token": lengths.sum(),
            "rollout": len(lengths) * lengths,
            "example": len(in_group) * in_group[group_ids],
            "constant": len(lengths) * self._max_tokens,
        }
        return torch.ones_like(lengths) / divisors[self.average]


def _kl(batch: LossBatch) -> Tensor:
    """Schulman's k3. Weighted from the sampler to the policy, its mean and its gradient are those of the KL."""
    assert batch.ref_logprobs is not None
    gap = (batch.ref_logprobs - batch.logprobs).clamp(-20, 20)
    lag = (batch.old_logprobs - batch.sampler_logprobs).exp().clamp(max=KL_WEIGHT_CAP)
    return (gap.expm1() - gap) * lag * (batch.logprobs - batch.old_logprobs).clamp(-20, 20).exp()


def _tally(name: str, value: Any, mask: Tensor) -> Tensor:
    """A value for each token or each rollout is averaged over those. One number stands for the micro-batch's tokens."""
    if not isinstance(value, Tensor | Real):
        raise InputError(f'the loss\'s metric "{name}" must be a tensor or a number, not {type(value).__name__}.')
    value = (
        value.detach().float() if isinstance(value, Tensor) else mask.new_full((), float(value), dtype=torch.float32)
    )
    if value.shape in (mask.shape[:1], (len(mask), 1)) and value.shape != mask.shape:
        return torch.stack([value.sum(), value.new_full((), len(mask))])
    if value.shape not in (mask.shape, ()):
        raise InputError(
            f'the loss\'s metric "{name}" has shape {list(value.shape)}. '
            f"Give it one value a token {list(mask.shape)}, one a rollout, or a single number."
        )
    return torch.stack([value.where(mask, 0).sum(), mask.sum()])
