"""A loss is a plain function from a `LossBatch` to one value a token. The trainer masks and averages."""

from trainer.losses.api import LossBatch, loss
from trainer.losses.builtin import cispo, dapo, dppo, dr_grpo, grpo, gspo

__all__ = ["LossBatch", "cispo", "dapo", "dppo", "dr_grpo", "grpo", "gspo", "loss"]
