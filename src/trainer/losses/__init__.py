"""A loss is a plain function from a `LossBatch` to one value a token. The trainer masks and averages."""

from trainer.losses.api import EnvironmentBatch, LossBatch, LossResult, Model, Models, State, loss

__all__ = ["EnvironmentBatch", "LossBatch", "LossResult", "Model", "Models", "State", "loss"]
