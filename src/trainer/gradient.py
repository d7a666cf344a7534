"""The gradient of one batch. It depends on the batch alone, never on micro-batches or the number of ranks."""

from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.config import Sampling
from rl_core.messages import Batch
from trainer.batching.packing import TokenSequence, partition, to_sequences
from trainer.batching.transfer import upload
from trainer.distributed import gather
from trainer.losses.objective import Objective
from trainer.model.policy import Policy
from trainer.oom import failing_together
from trainer.token_batch import TokenBatch

FILLER = TokenSequence([0, 0, 0], [2])  # for a rank with no work that must still join each pass


def own_micro_batches(policy: Policy, sequences: dict[int, list[TokenSequence]], budget: int) -> list[list[int]]:
    dealt = partition(sequences, dist.get_world_size(), budget, policy.layout, policy.work)
    own = dealt[dist.get_rank()]
    return own + [[]] * (max(map(len, dealt)) - len(own)) * policy.sharding.in_lockstep


def accumulate_gradient(
    policy: Policy,
    batch: Batch,
    objective: Objective,
    sampling: Sampling,
    budget: int,
    progress: Callable[[str], None] = lambda text: None,
    earlier: TokenBatch | None = None,
) -> TokenBatch:
    """Leaves the objective's gradient in `.grad`. After a step's first update, `earlier` is what that returned."""
    tokens, ranks = earlier or TokenBatch.of(batch), dist.get_world_size()
    members = [(group, rollout) for group in batch.groups for rollout in group.rollouts]
    sequences = {
        index: to_sequences(rollout.turns)
        for index, (group, rollout) in enumerate(members)
        if not objective.zero_on_flat or any(other.advantage for other in group.rollouts)
    }
    if not sequences:
        return tokens
    micro_batches = own_micro_batches(policy, sequences, budget)

    weights = tokens.weights(objective)
    with_reference = "ref_logprobs" in objective.needs and not earlier
    names = ["computed", "loss", "entropy", "old_logprobs", *["ref_logprobs"] * with_reference]

    def backward(loss_scale: float) -> tuple[Tensor, dict[str, Tensor], list[tuple[int, int]]]:
        found = torch.zeros(len(names), len(weights), device=policy.device)
        spans, tallies = [], dict[str, Tensor]()
        with policy.sharding.passes(), failing_together(policy):
            for number, rollouts in enumerate(micro_batches, 1):
                progress(f"training step {batch.step}, micro-batch {number} of {len(micro_batches)}")
                parts = [part for index in rollouts for part in sequences[index]] or [FILLER]
                reference = {"ref_logprobs": policy.reference(parts, sampling)} if with_reference else {}
                logprobs, entropy = policy(parts, sampling, "entropy" in objective.needs)
                if not rollouts:
                    (logprobs.sum() * 0).backward()
                    continue
                positions, first = tokens.positions(rollouts), {} if earlier else {"old_logprobs": logprobs.detach()}
                inputs, real = tokens.loss_batch(rollouts, logprobs, entropy, **first, **reference)
                values, metrics = objective(inputs)
                losses = values.flatten().index_select(0, real)
                share = (losses * upload(weights[positions].float(), policy.device)).sum()
                (share * (ranks * loss_scale) + 0 * logprobs.sum()).backward()  # FSDP divides by the ranks
                results = [torch.ones_like(logprobs), losses.float(), entropy, logprobs, *reference.values()]
                found.index_copy_(1, upload(positions, policy.device), torch.stack(results).detach())
                tallies |= {name: tally + tallies.get(name, 0) for name, tally in metrics.items()}
                spans += policy.spans
        return found, tallies, spans

    found, tallies, spans = policy.loss_scaler.run(backward, token_weight=weights.max().item())
    own = found.cpu()
    work = [sum(end - start for start, end in spans), policy.work.flops(spans, int(own[0].sum()))]
    for (computed, flops), sums in gather([work, {name: tally.tolist() for name, tally in tallies.items()}]):
        tokens.computed, tokens.flops = tokens.computed + computed, tokens.flops + flops
        tokens.tallies |= {name: np.add(pair, tokens.tallies.get(name, 0)) for name, pair in sums.items()}
    tokens.trained += sum(len(part.ids) - 1 for parts in sequences.values() for part in parts)
    if not earlier:
        dist.all_reduce(own)
        tokens.loss = (own[1].double() @ weights).item()
        tokens.per_token |= {
            name: row.where(own[0] > 0, torch.nan) for name, row in zip(names[2:], own[2:], strict=True)
        }
    return tokens
