"""The weight of a KL penalty adapts, to hold the KL from the base model near a target (Ziegler et al. 2019).

    loss = GRPO's loss + weight * KL
    after each step: weight *= 1 + speed * clip(mean KL / target - 1, -0.2, 0.2)

The KL is in nats a token.
"""

from typing import Annotated

from pydantic import Field, PositiveFloat

from trainer.losses import LossBatch, LossResult, State, loss
from trainer.losses.builtin import grpo, kl_to_reference

FIRST_WEIGHT = 0.04
MAX_ERROR = 0.2


def adapt_weight(
    batch: LossBatch,
    state: State,
    first_weight: PositiveFloat = FIRST_WEIGHT,
    target: PositiveFloat = 0.05,
    speed: Annotated[float, Field(ge=0, le=4)] = 0.5,
) -> None:
    kl = kl_to_reference(batch)[batch.mask].mean().item()
    error = min(max(kl / target - 1, -MAX_ERROR), MAX_ERROR)
    state["weight"] = state.get("weight", first_weight) * (1 + speed * error)


@loss(needs="ref_logprobs", after_step=adapt_weight)
def adaptive_kl(batch: LossBatch, first_weight: PositiveFloat = FIRST_WEIGHT) -> LossResult:
    kl = kl_to_reference(batch)
    values, metrics = grpo(batch)
    return values + batch.state.get("weight", first_weight) * kl, metrics | {"kl": kl}
