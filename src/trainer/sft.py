"""What SFT adds to the trainer: its loss, and that loss on held-out examples."""

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.config import Sampling
from rl_core.config.schema import Loss
from rl_core.messages import Group
from trainer.batching.packing import to_sequences
from trainer.gradient import FILLER, own_micro_batches
from trainer.losses import LossBatch
from trainer.losses.objective import Objective
from trainer.model.policy import Policy


def cross_entropy(batch: LossBatch) -> Tensor:
    return -batch.logprobs


class Supervised:
    """In the place of a LossSource."""

    def __init__(self) -> None:
        self.objective = Objective(cross_entropy, Loss(), max_tokens=1)
        self.held_out: list[Group] = []

    def for_step(self, step: int) -> Objective:
        return self.objective

    @torch.no_grad()
    def validate(self, policy: Policy, budget: int) -> float:
        """The mean over the assistant's tokens."""
        sequences = dict(enumerate(to_sequences(group.rollouts[0].turns) for group in self.held_out))
        total = torch.zeros((), dtype=torch.float64)
        policy.set_dropout(False)
        with policy.sharding.passes():
            for rollouts in own_micro_batches(policy, sequences, budget):
                logprobs = policy([part for index in rollouts for part in sequences[index]] or [FILLER], Sampling())[0]
                total -= logprobs.sum().cpu() * bool(rollouts)
        policy.set_dropout(True)
        dist.all_reduce(total)
        return total.item() / sum(group.rollouts[0].sampled_tokens for group in self.held_out)
