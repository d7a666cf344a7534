"""Tries the largest micro-batch as a GPU run starts, so that it does not run out of memory in its hundredth step.

That also compiles the blocks. A CPU run has no trial. There it can take a minute, and the back-off would learn nothing
from it, since the kernel kills a process that takes too much memory instead of refusing it.
"""

import time
from collections.abc import Sequence

import torch.distributed as dist

from rl_core.config import Config
from rl_core.config.training import Loss
from rl_core.events import Reporter
from rl_core.messages import Batch, Group, Rollout, TrainBatch, Turn
from trainer.gradient import accumulate_gradient
from trainer.losses import loss
from trainer.losses.objective import Objective, needs_of
from trainer.model.policy import Policy
from trainer.oom import OomBackoff
from trainer.tokens.batch import TokenBatch

NOTICEABLE_SECONDS = 10
ID_BASE, ID_DIGITS = 64, 4  # every vocabulary has this many tokens


def warm_up_memory(
    policy: Policy,
    objectives: Sequence[Objective],
    config: Config,
    max_sampled_tokens: int,
    backoff: OomBackoff,
    reporter: Reporter,
) -> None:
    """Leaves the back-off with a budget that has proved to fit. It runs while the first rollouts are sampled."""
    reporter.status("trying the largest micro-batch")
    # The made-up batch lacks what an algorithm's hooks would add. This loss needs none of that, and as much memory.
    stand_in = Objective(loss(lambda batch: batch.entropy - batch.logprobs, needs=needs_of(objectives)), Loss(), 1)

    def forward_and_backward(budget: int) -> None:
        batch = TrainBatch.of(largest_batch(budget, config.max_seq_len, max_sampled_tokens, dist.get_world_size()))
        accumulate_gradient(policy, batch, TokenBatch.of(batch), [stand_in], config.sampling, budget)

    began = time.monotonic()
    backoff.run(forward_and_backward)
    policy.zero_grad()

    seconds = time.monotonic() - began
    if seconds > NOTICEABLE_SECONDS:
        reporter.stage(
            f"the largest micro-batch fits. Trying it took {seconds:.0f} s of step 1; a lower max_seq_len takes less"
        )


def largest_batch(budget: int, max_seq_len: int, max_sampled_tokens: int, ranks: int) -> Batch:
    """Makes up a full micro-batch of the longest rollouts for each rank."""
    longest = max_seq_len - 1  # the last token is no input
    count, rest = divmod(max(budget, longest), longest)
    input_lengths = [longest] * count
    if rest:
        input_lengths.append(rest)

    rollouts = []
    for number, input_length in enumerate(input_lengths * ranks):
        ids = _distinct_ids(number, input_length + 1)
        sampled = min(max_sampled_tokens, input_length)
        turn = Turn(ids[:-sampled], ids[-sampled:], [0.0] * sampled, "length", version=0)
        rollouts.append(Rollout([turn], reward=1, advantage=1))
    return Batch(step=0, groups=[Group(env="", example_id=0, rollouts=rollouts)])


def _distinct_ids(number: int, length: int) -> list[int]:
    """Repeats the digits of the rollout's number, so that no two rollouts share a prefix of any size."""
    digits = [number // ID_BASE**place % ID_BASE for place in range(ID_DIGITS)]
    return [digits[position % ID_DIGITS] for position in range(length)]
