"""A loss is a plain function from a `LossBatch` to one value a token. The trainer masks and averages."""

from trainer.losses.api import LossBatch, loss

__all__ = ["LossBatch", "loss"]
