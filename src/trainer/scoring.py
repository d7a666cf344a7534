"""Computes the logprobs of rollouts without training on them, for SFT's validation and for an update's divergence."""

import torch
from torch import Tensor

from rl_core.config import Sampling
from rl_core.messages import TrainRollout
from trainer.batching.packing import to_sequences
from trainer.gradient import micro_batches_of_this_rank
from trainer.model.policy import Policy


@torch.no_grad()
def score_this_ranks_share(
    policy: Policy, rollouts: list[TrainRollout], sampling: Sampling, budget: int
) -> list[Tensor]:
    """Returns each rollout's logprobs on the CPU, with dropout off. Every rank must call it.

    They are 0 for a rollout that another rank has computed, so a sum over the ranks gives them all.
    """
    sequences = {index: to_sequences(rollout) for index, rollout in enumerate(rollouts)}
    by_rollout = [torch.zeros(rollout.sampled_tokens) for rollout in rollouts]
    policy.set_dropout(False)
    with policy.sharding.passes():
        for micro_batch in micro_batches_of_this_rank(policy, sequences, budget):
            logprobs = policy(micro_batch.sequences, sampling).logprobs
            if micro_batch.is_filler:
                continue
            pieces = logprobs.cpu().split([rollouts[index].sampled_tokens for index in micro_batch.rollouts])
            for index, piece in zip(micro_batch.rollouts, pieces, strict=True):
                by_rollout[index] = piece
    policy.set_dropout(True)
    return by_rollout
