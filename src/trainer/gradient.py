"""Computes the gradient of one batch. It depends on the batch alone, never on micro-batches or the number of ranks.

    loss = sum over all sampled tokens of (token's weight * token's loss)

The weights do the averaging, and are worked out from the whole batch before it is split.
So each micro-batch can run its own backward pass, and the gradients add up to that of the sum.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from rl_core.config import Sampling
from rl_core.messages import TrainBatch
from trainer.batching.packing import FILLER, MicroBatch, TokenSequence, partition, to_sequences
from trainer.batching.transfer import upload
from trainer.losses.objective import Objective
from trainer.model.policy import Policy
from trainer.oom import failing_together
from trainer.rank_results import RankResults
from trainer.token_batch import TokenBatch

Sequences = dict[int, list[TokenSequence]]  # by the rollout's index in the batch


def accumulate_gradient(
    policy: Policy,
    batch: TrainBatch,
    tokens: TokenBatch,
    objective: Objective,
    sampling: Sampling,
    budget: int,
    progress: Callable[[str], None] = lambda text: None,
) -> None:
    """Leaves the objective's gradient in `.grad`, and records in `tokens` what the passes have computed.

    `budget` is the most tokens that a micro-batch may have. Every rank must call this with the same batch.
    """
    sequences = _sequences_to_train(batch, objective)
    if not sequences:
        return
    micro_batches = micro_batches_of_this_rank(policy, sequences, budget)
    token_weights = tokens.weights(objective)  # [sampled tokens of the whole batch]
    with_reference = "ref_logprobs" in objective.needs

    def run_passes(loss_scale: float) -> RankResults:
        # FSDP averages the ranks' gradients, and we want their sum.
        factor = dist.get_world_size() * loss_scale
        results = RankResults(len(token_weights), policy.device, with_reference)
        passes = _Passes(policy, tokens, objective, sampling, token_weights, factor, results)
        with policy.sharding.passes(), failing_together(policy):
            for number, micro_batch in enumerate(micro_batches, 1):
                progress(f"training step {batch.step}, micro-batch {number} of {len(micro_batches)}")
                passes.forward_and_backward(micro_batch)
        return results

    # The loss scale is 1, except in fp16. There the scaler divides it out again, and retries after an overflow.
    results = policy.loss_scaler.run(run_passes, token_weight=token_weights.max().item())
    results.merge_into(tokens, token_weights, policy.flops_model)
    tokens.trained += sum(len(sequence.ids) - 1 for rollout in sequences.values() for sequence in rollout)


@dataclass
class _Passes:
    """Runs the micro-batches of one update on this rank."""

    policy: Policy
    tokens: TokenBatch
    objective: Objective
    sampling: Sampling
    token_weights: Tensor
    factor: float  # on the loss. FSDP and the loss scaler undo it
    results: RankResults

    def forward_and_backward(self, micro_batch: MicroBatch) -> None:
        policy, tokens, needs = self.policy, self.tokens, self.objective.needs
        is_first_update = not tokens.has_old_logprobs

        ref_logprobs = None
        if "ref_logprobs" in needs and is_first_update:
            ref_logprobs = policy.reference_logprobs(micro_batch.sequences, self.sampling)
        output = policy(micro_batch.sequences, self.sampling, train_entropy="entropy" in needs)
        logprobs = output.logprobs  # [sampled tokens of the micro-batch]
        # Adding this runs the backward pass through the model even if the loss does not, as FSDP requires.
        zero = 0 * logprobs.sum()
        if micro_batch.is_filler:
            zero.backward()
            return

        # The first update's own logprobs are the old ones, so its ratio is 1. Later updates find them in `tokens`.
        old_logprobs = logprobs.detach() if is_first_update else None
        loss_batch, real_tokens = tokens.loss_batch(
            micro_batch.rollouts, logprobs, output.entropy, old_logprobs, ref_logprobs
        )
        padded_losses, loss_metrics = self.objective(loss_batch)  # [rollouts, tokens]
        losses = padded_losses.flatten().index_select(0, real_tokens)  # [sampled tokens of the micro-batch]

        positions = tokens.positions(micro_batch.rollouts)
        weights = upload(self.token_weights[positions].float(), policy.device)
        loss = (losses * weights).sum()
        (loss * self.factor + zero).backward()

        self.results.add(positions, output, losses, ref_logprobs, loss_metrics)


def _sequences_to_train(batch: TrainBatch, objective: Objective) -> Sequences:
    """Skips a group whose advantages are all 0, if the loss is 0 there. Its tokens still count in the average."""
    sequences = {}
    first_index = 0
    for group in batch.groups:
        has_signal = any(rollout.advantage != 0 for rollout in group)
        if has_signal or not objective.zero_on_flat:
            for index, rollout in enumerate(group, first_index):
                sequences[index] = to_sequences(rollout)
        first_index += len(group)
    return sequences


def micro_batches_of_this_rank(policy: Policy, sequences: Sequences, budget: int) -> list[MicroBatch]:
    """Every rank computes the same partition, and takes its own share of it."""
    shares = partition(sequences, dist.get_world_size(), budget, policy.layout, policy.flops_model)
    micro_batches = []
    for rollouts in shares[dist.get_rank()]:
        micro_batches.append(MicroBatch(rollouts, [sequence for index in rollouts for sequence in sequences[index]]))
    if policy.sharding.in_lockstep:  # then every rank must run as many passes as the busiest
        missing = max(len(share) for share in shares) - len(micro_batches)
        micro_batches += [FILLER] * missing
    return micro_batches
