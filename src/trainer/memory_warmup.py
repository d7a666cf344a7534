"""A run that would run out of memory in its hundredth step finds out while the first rollouts are sampled."""

import time

import torch.distributed as dist

from rl_core.config import Config
from rl_core.events import Reporter
from rl_core.messages import Batch, Group, Rollout, Turn
from trainer.batching.packing import to_sequences
from trainer.gradient import accumulate_gradient
from trainer.losses.objective import Objective
from trainer.model.policy import Policy
from trainer.oom import OomBackoff, failing_together

NOTICEABLE_SECONDS = 10


def try_the_worst(policy: Policy, objective: Objective, config: Config, tokens: int, reporter: Reporter) -> OomBackoff:
    reporter.status("trying the largest micro-batch")
    # On a CPU the backward pass would take most of the time, and add only one block's memory.
    forward_only = policy.device.type == "cpu" and not policy.sharding.in_lockstep

    def attempt(tokens: int) -> None:
        ranks = 1 if forward_only else dist.get_world_size()
        sampled = config.max_seq_len if config.is_sft else config.sampling.max_tokens
        batch = worst_batch(tokens, config.max_seq_len, sampled, ranks)
        if forward_only:
            with policy.sharding.passes(), failing_together(policy):
                policy([to_sequences(rollout.turns)[0] for rollout in batch.groups[0].rollouts], config.sampling)
        else:
            accumulate_gradient(policy, batch, objective, config.sampling, tokens)
        policy.zero_grad()

    began, budget = time.monotonic(), OomBackoff(policy, tokens, config.max_seq_len, reporter.warn)
    budget.run(attempt)
    if (seconds := time.monotonic() - began) > NOTICEABLE_SECONDS:
        reporter.stage(
            f"the largest micro-batch fits. Trying it took {seconds:.0f} s of step 1; a lower max_seq_len takes less"
        )
    return budget


def worst_batch(budget: int, max_seq_len: int, max_tokens: int, ranks: int) -> Batch:
    """For each rank, a full micro-batch of the longest rollouts, which share nothing."""
    whole, rest = divmod(max(budget, max_seq_len - 1), max_seq_len - 1)
    rollouts = []
    for number, inputs in enumerate(([max_seq_len - 1] * whole + [rest] * bool(rest)) * ranks):
        ids = [(number >> 6 * (at % 4)) % 64 for at in range(inputs + 1)]
        sampled = min(max_tokens, inputs)
        rollouts.append(Rollout([Turn(ids[:-sampled], ids[-sampled:], [0.0] * sampled, "length", 0)], 1, advantage=1))
    return Batch(0, [Group("", 0, rollouts)])
