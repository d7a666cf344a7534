"""SAPO puts a smooth gate in place of PPO's clip (Gao et al. 2025).

    loss = -w A (4 / t) sigmoid(t (r - 1))

r is PPO's ratio, and w the off-policy weight. t is `positive` where A > 0, and otherwise `negative`.
"""

from pydantic import PositiveFloat

from trainer.losses import LossBatch, LossResult, loss
from trainer.losses.builtin import OffPolicy, importance_weight, log_ratio_of


@loss(average="rollout", zero_on_flat=True)
def sapo(
    batch: LossBatch,
    positive: PositiveFloat = 1.0,
    negative: PositiveFloat = 1.05,
    off_policy: OffPolicy = "truncate",
    weight_cap: PositiveFloat = 2.0,
) -> LossResult:
    ratio = log_ratio_of(batch.logprobs, batch.old_logprobs).exp()
    temperature = (batch.advantages > 0) * positive + (batch.advantages <= 0) * negative
    gate = 4 / temperature * (temperature * (ratio - 1)).sigmoid()
    weight, capped = importance_weight(batch, off_policy, weight_cap)
    return -weight * batch.advantages * gate, {"capped": capped}
