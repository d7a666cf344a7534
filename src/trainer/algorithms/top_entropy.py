"""The top-entropy mask trains only on the tokens at which the model is least sure (Wang et al. 2025).

loss = [entropy >= the whole batch's quantile at 1 - share] * GRPO's loss
"""

from typing import Annotated

from pydantic import Field

from trainer.losses import LossBatch, LossResult, State, loss
from trainer.losses.builtin import grpo

TIE = 1e-4  # tokens after one prefix have one entropy, and rounding must not keep some and drop the others


def find_threshold(batch: LossBatch, state: State, share: Annotated[float, Field(gt=0, le=1)] = 0.2) -> None:
    entropies = batch.entropy[batch.mask]
    kept = max(1, round(share * len(entropies)))
    state["threshold"] = entropies.topk(kept).values[-1].item()


@loss(before_step=find_threshold, zero_on_flat=True)
def top_entropy(batch: LossBatch) -> LossResult:
    keep = batch.entropy >= batch.state["threshold"] - TIE
    values, metrics = grpo(batch)
    return keep * values, metrics | {"kept": keep}
