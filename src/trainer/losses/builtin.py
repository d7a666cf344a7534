"""These are PPO and its variants. To change one, copy this file, and name yours as "file.py:function".

PPO's ratio is 1 in a step's first update. So the clips act only if `optimizer.updates_per_step` is above 1.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeFloat, PositiveFloat

from trainer.losses import LossBatch, LossResult, loss

if TYPE_CHECKING:
    from torch import Tensor

OffPolicy = Literal["truncate", "mask", "off"]
KL_WEIGHT_CAP = 2.0  # as the PPO losses' default


@loss(zero_on_flat=True)
def grpo(
    batch: LossBatch,
    clip_low: PositiveFloat = 0.2,
    clip_high: PositiveFloat = 0.2,
    off_policy: OffPolicy = "truncate",
    weight_cap: PositiveFloat = 2.0,
) -> LossResult:
    """GRPO applies PPO's clipped objective to each token (Shao et al. 2024)."""
    ratio = log_ratio_of(batch.logprobs, batch.old_logprobs).exp()
    values, clipped = _ppo(ratio, batch.advantages, clip_low, clip_high)
    weight, capped = importance_weight(batch, off_policy, weight_cap)
    return values * weight, {"clipped": clipped, "capped": capped}


@loss(average="constant", advantage="mean", zero_on_flat=True)
def dr_grpo(
    batch: LossBatch,
    clip_low: PositiveFloat = 0.2,
    clip_high: PositiveFloat = 0.2,
    off_policy: OffPolicy = "truncate",
    weight_cap: PositiveFloat = 2.0,
) -> LossResult:
    """Dr. GRPO divides by neither lengths nor the group's deviation (Liu et al. 2025)."""
    return grpo(batch, clip_low, clip_high, off_policy, weight_cap)


@loss(zero_on_flat=True)
def dapo(
    batch: LossBatch,
    clip_low: PositiveFloat = 0.2,
    clip_high: PositiveFloat = 0.28,
    off_policy: OffPolicy = "truncate",
    weight_cap: PositiveFloat = 2.0,
) -> LossResult:
    """DAPO clips higher than GRPO, and gives truncated rollouts no loss (Yu et al. 2025)."""
    values, metrics = grpo(batch, clip_low, clip_high, off_policy, weight_cap)
    return values * ~batch.truncated[:, None], metrics


@loss(average="rollout", zero_on_flat=True)
def gspo(
    batch: LossBatch,
    clip_low: PositiveFloat = 3e-4,
    clip_high: PositiveFloat = 4e-4,
    off_policy: OffPolicy = "truncate",
    weight_cap: PositiveFloat = 2.0,
) -> LossResult:
    """GSPO takes one ratio for a whole rollout: the geometric mean of its tokens' (Zheng et al. 2025)."""
    log_ratio = log_ratio_of(batch.logprobs, batch.old_logprobs) * batch.mask
    ratio = (log_ratio.sum(1, keepdim=True) / batch.mask.sum(1, keepdim=True)).exp()
    values, clipped = _ppo(ratio, batch.advantages, clip_low, clip_high)
    weight, capped = importance_weight(batch, off_policy, weight_cap)
    return values * weight, {"clipped": clipped, "capped": capped}


@loss(zero_on_flat=True)
def cispo(batch: LossBatch, cap: PositiveFloat = 5.0) -> LossResult:
    """CISPO is REINFORCE with a capped importance weight, so that no token loses its gradient (MiniMax 2025)."""
    ratio = log_ratio_of(batch.logprobs, batch.sampler_logprobs).exp().detach()
    return -ratio.clamp(max=cap) * batch.advantages * batch.logprobs, {"clipped": ratio > cap}


@loss
def dppo(batch: LossBatch, max_move: PositiveFloat = 0.2, penalty: NonNegativeFloat = 1e-3) -> LossResult:
    """DPPO bounds how far a token's probability moves from the sampler's, instead of its ratio (Qi et al. 2026)."""
    log_ratio = log_ratio_of(batch.logprobs, batch.sampler_logprobs)
    moved = (batch.logprobs.exp() - batch.sampler_logprobs.exp()) * batch.advantages.sign()
    keep = moved <= max_move
    return keep * -batch.advantages * log_ratio.exp() + penalty * log_ratio**2, {"clipped": ~keep}


def log_ratio_of(logprobs: Tensor, other: Tensor) -> Tensor:
    """Returns the difference of two logprobs. Unclamped, its exponential could overflow and make the gradient NaN."""
    return (logprobs - other).clamp(-20, 20)


def _ppo(ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Returns PPO's loss for each token, and where the clip took effect."""
    unclipped = ratio * advantages
    clipped = ratio.clamp(1 - low, 1 + high) * advantages
    return -unclipped.minimum(clipped), clipped < unclipped


def importance_weight(batch: LossBatch, off_policy: OffPolicy, cap: float) -> tuple[Tensor, Tensor]:
    """Corrects for a sampler that is stale or rounds differently. Also returns where the weight is above the cap."""
    weight = log_ratio_of(batch.old_logprobs, batch.sampler_logprobs).exp()
    if off_policy == "off":
        return weight.new_ones(weight.shape), batch.mask.new_zeros(weight.shape)
    above_the_cap = cap if off_policy == "truncate" else 0  # "mask" drops the token
    return weight.where(weight <= cap, above_the_cap), weight > cap


def kl_to_reference(batch: LossBatch) -> Tensor:
    """Estimates KL(policy || reference) for each token, by Schulman's k3.

    The tokens come from the sampler and not from the policy. So k3 gets the importance weight policy / sampler,
    which makes both its mean and its gradient those of the KL.
    """
    assert batch.ref_logprobs is not None
    log_ratio = log_ratio_of(batch.ref_logprobs, batch.logprobs)
    sampler_to_old, _ = importance_weight(batch, "truncate", KL_WEIGHT_CAP)
    old_to_policy = log_ratio_of(batch.logprobs, batch.old_logprobs).exp()
    return (log_ratio.expm1() - log_ratio) * sampler_to_old * old_to_policy
