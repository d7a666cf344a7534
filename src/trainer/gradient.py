"""The gradient of one batch. It depends on the batch alone, never on micro-batches or the number of ranks."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from rl_core.config import Sampling
from rl_core.messages import Batch
from trainer.losses import Loss
from trainer.memory import failing_together
from trainer.packing import TokenSequence, deal, to_sequences
from trainer.policy import Policy
from trainer.tokens import Tokens
from trainer.transfer import upload

FILLER = TokenSequence([0, 0, 0], [2])  # for a rank with no work that must still join each pass


def accumulate_gradient(
    policy: Policy,
    batch: Batch,
    loss: Loss,
    sampling: Sampling,
    budget: int,
    progress: Callable[[str], None] = lambda text: None,
) -> Tokens:
    """Leaves in `.grad` the gradient of the loss's mean over all the batch's sampled tokens."""
    tokens = Tokens.of(batch)
    total, ranks = int(tokens.lengths.sum()), dist.get_world_size()
    # A skipped group's tokens still count in the mean.
    members = [(group, rollout) for group in batch.groups for rollout in group.rollouts]
    sequences = {
        index: to_sequences(rollout.turns)
        for index, (group, rollout) in enumerate(members)
        if not loss.zero_on_flat or any(other.advantage for other in group.rollouts)
    }
    if not sequences:
        return tokens
    dealt = deal(sequences, ranks, budget, policy.layout, policy.work)
    micro_batches = dealt[dist.get_rank()]
    if policy.sharding.in_lockstep:
        micro_batches += [[]] * (max(map(len, dealt)) - len(micro_batches))

    found = torch.zeros(4, total, device=policy.device)  # logprob, entropy, loss, and 1 where computed
    spans = []
    with policy.sharding.passes(), failing_together(policy):
        for number, rollouts in enumerate(micro_batches, 1):
            progress(f"training step {batch.step}, micro-batch {number} of {len(micro_batches)}")
            logprobs, entropy = policy([part for index in rollouts for part in sequences[index]] or [FILLER], sampling)
            if not rollouts:
                (logprobs.sum() * 0).backward()
                continue
            inputs, real = tokens.loss_batch(rollouts, logprobs, entropy)
            losses = loss.function(inputs).flatten().index_select(0, real)
            (losses.sum() * ranks / total).backward()  # FSDP divides by the ranks
            results = torch.stack([logprobs, entropy, losses, torch.ones_like(losses)]).detach()
            found.index_copy_(1, upload(tokens.positions(rollouts), policy.device), results)
            spans += policy.spans

    found = found.cpu()
    done = [sum(end - start for start, end in spans), policy.work.flops(spans, int(found[3].sum()))]
    dist.all_reduce(found)
    dist.all_reduce(work := torch.tensor(done, dtype=torch.float64))
    for row, name in enumerate(("old_logprobs", "entropy")):
        tokens.per_token[name] = found[row].where(found[3] > 0, torch.nan)
    tokens.loss = found[2].double().sum().item() / total
    tokens.computed, tokens.flops = int(work[0]), float(work[1])
    tokens.trained = sum(len(part.ids) - 1 for parts in sequences.values() for part in parts)
    return tokens
