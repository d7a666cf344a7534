"""These are the built-in losses. To change one, copy this file, and name yours as "file.py:function".

PPO's ratio is 1 in a step's first update. So the clips act only if `optimizer.updates_per_step` is above 1.
"""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from trainer.losses import LossBatch, loss

Result = tuple[Tensor, dict[str, Tensor]]  # one value a token, and metrics
OffPolicy = Literal["truncate", "mask", "off"]


@loss(zero_on_flat=True)
def grpo(
    batch: LossBatch,
    clip_low: PositiveFloat = 0.2,
    clip_high: PositiveFloat = 0.2,
    off_policy: OffPolicy = "truncate",
    weight_cap: PositiveFloat = 2.0,
) -> Result:
    """GRPO applies PPO's clipped objective to each token (Shao et al. 2024)."""
    ratio = _log_ratio(batch.logprobs, batch.old_logprobs).exp()
    values, clipped = _ppo(ratio, batch.advantages, clip_low, clip_high)
    weight, capped = _importance_weight(batch, off_policy, weight_cap)
    return values * weight, {"clipped": clipped, "capped": capped}


@loss(average="constant", advantage="mean", zero_on_flat=True)
def dr_grpo(
    batch: LossBatch,
    clip_low: PositiveFloat = 0.2,
    clip_high: PositiveFloat = 0.2,
    off_policy: OffPolicy = "truncate",
    weight_cap: PositiveFloat = 2.0,
) -> Result:
    """Dr. GRPO divides by neither lengths nor the group's deviation (Liu et al. 2025)."""
    return grpo(batch, clip_low, clip_high, off_policy, weight_cap)


@loss(zero_on_flat=True)
def dapo(
    batch: LossBatch,
    clip_low: PositiveFloat = 0.2,
    clip_high: PositiveFloat = 0.28,
    off_policy: OffPolicy = "truncate",
    weight_cap: PositiveFloat = 2.0,
) -> Result:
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
) -> Result:
    """GSPO takes one ratio for a whole rollout: the geometric mean of its tokens' (Zheng et al. 2025)."""
    log_ratio = _log_ratio(batch.logprobs, batch.old_logprobs) * batch.mask
    ratio = (log_ratio.sum(1, keepdim=True) / batch.mask.sum(1, keepdim=True)).exp()
    values, clipped = _ppo(ratio, batch.advantages, clip_low, clip_high)
    weight, capped = _importance_weight(batch, off_policy, weight_cap)
    return values * weight, {"clipped": clipped, "capped": capped}


@loss(zero_on_flat=True)
def cispo(batch: LossBatch, cap: PositiveFloat = 5.0) -> Result:
    """CISPO is REINFORCE with a capped importance weight, so that no token loses its gradient (MiniMax 2025)."""
    ratio = _log_ratio(batch.logprobs, batch.sampler_logprobs).exp().detach()
    return -ratio.clamp(max=cap) * batch.advantages * batch.logprobs, {"clipped": ratio > cap}


@loss
def dppo(batch: LossBatch, max_move: PositiveFloat = 0.2, penalty: NonNegativeFloat = 1e-3) -> Result:
    """DPPO bounds how far a token's probability moves from the sampler's, instead of its ratio (Qi et al. 2026)."""
    log_ratio = _log_ratio(batch.logprobs, batch.sampler_logprobs)
    moved = (batch.logprobs.exp() - batch.sampler_logprobs.exp()) * batch.advantages.sign()
    keep = moved <= max_move
    return keep * -batch.advantages * log_ratio.exp() + penalty * log_ratio**2, {"clipped": ~keep}


def _log_ratio(logprobs: Tensor, other: Tensor) -> Tensor:
    return (logprobs - other).clamp(-20, 20)  # unclamped, an overflow makes the gradient NaN


def _ppo(ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Returns PPO's loss for each token, and where the clip took effect."""
    unclipped = ratio * advantages
    clipped = ratio.clamp(1 - low, 1 + high) * advantages
    return -torch.minimum(unclipped, clipped), clipped < unclipped


def _importance_weight(batch: LossBatch, off_policy: OffPolicy, cap: float) -> tuple[Tensor, Tensor]:
    """Corrects for a sampler that is stale or rounds differently. Also returns where the weight is above the cap."""
    weight = _log_ratio(batch.old_logprobs, batch.sampler_logprobs).exp()
    if off_policy == "off":
        return torch.ones_like(weight), torch.zeros_like(batch.mask)
    above_the_cap = cap if off_policy == "truncate" else 0  # "mask" drops the token
    return weight.where(weight <= cap, above_the_cap), weight > cap
