"""The gradient of one batch. It depends on the batch alone, never on micro-batches or the number of ranks."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from rl_core.config import Sampling
from rl_core.messages import Batch
from trainer.losses import LossFunction
from trainer.packing import TokenSequence, cost, deal, to_sequences
from trainer.policy import Policy
from trainer.tokens import Tokens

FILLER = TokenSequence([0, 0, 0], [2])  # for a rank with no work, which must still join each pass


def accumulate_gradient(
    policy: Policy,
    batch: Batch,
    loss: LossFunction,
    sampling: Sampling,
    budget: int,
    progress: Callable[[str], None] = lambda text: None,
) -> Tokens:
    """Leaves in `.grad` the gradient of the loss's mean over all the batch's sampled tokens."""
    tokens = Tokens.of(batch)
    total, ranks = int(tokens.lengths.sum()), dist.get_world_size()
    # A group without advantages has no gradient. It is skipped, but its tokens still count in the mean.
    members = [(group, rollout) for group in batch.groups for rollout in group.rollouts]
    sequences = {
        index: to_sequences(rollout.turns)
        for index, (group, rollout) in enumerate(members)
        if any(other.advantage for other in group.rollouts)
    }
    lengths = {index: [len(sequence.inputs) for sequence in parts] for index, parts in sequences.items()}
    dealt = deal(lengths, ranks, budget, policy.packed)

    found = torch.zeros(4, total, device=policy.device)  # logprob, entropy, loss, and 1 where computed
    micro_batches = dealt[dist.get_rank()]
    for number, rollouts in enumerate(micro_batches, 1):
        progress(f"training step {batch.step}, micro-batch {number} of {len(micro_batches)}")
        logprobs, entropy = policy([part for index in rollouts for part in sequences[index]] or [FILLER], sampling)
        if not rollouts:
            (logprobs.sum() * 0).backward()
            continue
        inputs = tokens.loss_batch(rollouts, logprobs, entropy)
        losses = loss(inputs)[inputs.mask]
        (losses.sum() * ranks / total).backward()  # FSDP divides by the ranks
        found[:, tokens.positions(rollouts)] = torch.stack(
            [logprobs, entropy, losses, torch.ones_like(losses)]
        ).detach()

    found = found.cpu()
    dist.all_reduce(found)
    for row, name in enumerate(("old_logprobs", "entropy")):
        tokens.per_token[name] = found[row].where(found[3] > 0, torch.nan)
    tokens.loss = found[2].double().sum().item() / total
    everywhere = [rollouts for share in dealt for rollouts in share]
    tokens.computed = sum(cost([n for index in each for n in lengths[index]], policy.packed) for each in everywhere)
    return tokens
