"""On-policy distillation: the student samples, and a teacher grades each token (Agarwal et al. 2024).

    loss = -keep (A + weight sg(q - p)) s + penalty (p - m)^2

Its gradient is that of each token's reverse KL to the teacher. A is 0 unless the config names an advantage.
keep is 0 once the token's probability has fallen by `max_fall` below the sampler's.
"""

import asyncio
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat

from rl_core.messages import Group
from trainer.losses import LossBatch, LossResult, Models, loss
from trainer.losses.builtin import log_ratio_of


async def ask_teacher(group: Group, models: Models) -> dict[str, Any]:
    return {"teacher_logprobs": await asyncio.gather(*map(models.teacher.logprobs, group.rollouts))}


@loss(advantage="none", needs="teacher_logprobs", annotate=ask_teacher)
def opd(
    batch: LossBatch, weight: NonNegativeFloat = 1.0, max_fall: PositiveFloat = 0.2, penalty: NonNegativeFloat = 1e-3
) -> LossResult:
    teacher_gap = (batch.values["teacher_logprobs"] - batch.logprobs).detach()
    advantages = batch.advantages + weight * teacher_gap
    log_ratio = log_ratio_of(batch.logprobs, batch.sampler_logprobs)
    keep = batch.logprobs.exp() - batch.sampler_logprobs.exp() >= -max_fall
    values = keep * -advantages * log_ratio.exp() + penalty * log_ratio**2
    return values, {"teacher_kl": -teacher_gap, "clipped": ~keep}
