"""ECHO also teaches the model to predict what the environment replies, which a failed rollout shows as well as any.

loss = the mean of GRPO's loss over the sampled tokens + the mean of -weight p over the environment's tokens
"""

from pydantic import NonNegativeFloat

from trainer.losses import EnvironmentBatch, LossBatch, LossResult, loss
from trainer.losses.builtin import grpo


def predict_environment(
    batch: EnvironmentBatch, tool_weight: NonNegativeFloat = 0.1, user_weight: NonNegativeFloat = 0.1
) -> LossResult:
    weight = batch.from_tool * tool_weight + ~batch.from_tool * user_weight
    return -weight * batch.logprobs, {"environment_cross_entropy": -batch.logprobs}


@loss(on_environment=predict_environment)
def echo(batch: LossBatch) -> LossResult:
    return grpo(batch)
