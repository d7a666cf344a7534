"""Computes the gradient of one batch. It depends on the batch alone, never on micro-batches or the number of ranks.

`tokens/batch_loss.py` weighs each token by counts from the whole batch.
So each micro-batch can run its own backward pass, and the gradients add up to that of the batch's loss.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch.distributed as dist

from rl_core.algorithm.declaration import Need
from rl_core.config import Sampling
from rl_core.messages import TrainBatch
from trainer.batching.packing import FILLER, MicroBatch, TokenSequence, partition, to_sequences
from trainer.losses.objective import Objective, needs_of
from trainer.model.policy import Policy
from trainer.oom import failing_together
from trainer.tokens.batch import TokenBatch
from trainer.tokens.batch_loss import BatchLoss
from trainer.tokens.rank_results import RankResults

Sequences = dict[int, list[TokenSequence]]  # by the rollout's index in the batch


def accumulate_gradient(
    policy: Policy,
    batch: TrainBatch,
    tokens: TokenBatch,
    objectives: Sequence[Objective],
    sampling: Sampling,
    budget: int,
    progress: Callable[[str], None] = lambda text: None,
) -> None:
    """Leaves the gradient in `.grad`, and records in `tokens` what the passes have computed.

    `budget` is the most tokens that a micro-batch may have. Every rank must call this with the same batch.
    """
    sequences = _sequences_to_train(batch, objectives)
    if not sequences:
        return
    micro_batches = micro_batches_of_this_rank(policy, sequences, budget)
    batch_loss = BatchLoss(tokens, objectives)
    needs = needs_of(objectives)

    def run_passes(loss_scale: float) -> RankResults:
        # FSDP averages the ranks' gradients, and we want their sum.
        factor = dist.get_world_size() * loss_scale
        results = RankResults(tokens, policy.device, with_reference="ref_logprobs" in needs)
        passes = _Passes(policy, tokens, batch_loss, needs, sampling, factor, results)
        with policy.sharding.passes(), failing_together(policy):
            for number, micro_batch in enumerate(micro_batches, 1):
                progress(f"training step {batch.step}, micro-batch {number} of {len(micro_batches)}")
                passes.forward_and_backward(micro_batch)
        return results

    # The loss scale is 1, except in fp16. There the scaler divides it out again, and retries after an overflow.
    results = policy.loss_scaler.run(run_passes, token_weight=batch_loss.largest_weight)
    results.merge_update(policy.flops_model)
    tokens.trained += sum(len(sequence.ids) - 1 for rollout in sequences.values() for sequence in rollout)


@dataclass
class _Passes:
    """Runs the micro-batches of one update on this rank."""

    policy: Policy
    tokens: TokenBatch
    batch_loss: BatchLoss
    needs: set[Need]
    sampling: Sampling
    factor: float  # on the loss. FSDP and the loss scaler undo it
    results: RankResults

    def forward_and_backward(self, micro_batch: MicroBatch) -> None:
        policy, tokens, needs = self.policy, self.tokens, self.needs
        is_first_update = not tokens.has_old_logprobs

        fresh = {}  # each is [sampled tokens of the micro-batch]. The loss finds its other inputs in `tokens`
        if "ref_logprobs" in needs and is_first_update and not tokens.is_scored:
            fresh["ref_logprobs"] = policy.reference_logprobs(micro_batch.sequences, self.sampling)
        output = policy(micro_batch.sequences, self.sampling, train_entropy="entropy" in needs)
        # Adding this runs the backward pass through the model even if the loss does not, as FSDP requires.
        zero = 0 * output.logprobs.sum()
        if micro_batch.is_filler:
            zero.backward()
            return

        fresh["logprobs"] = output.logprobs
        if is_first_update:  # its own logprobs are the old ones, so its ratio is 1
            fresh["old_logprobs"] = output.logprobs.detach()
        if "entropy" in needs or not tokens.is_scored:  # or else the loss sees the very values that `before_step` saw
            fresh["entropy"] = output.entropy
        part = self.batch_loss.of(micro_batch.rollouts, fresh, output.environment_logprobs)
        (part.value * self.factor + zero).backward()

        self.results.add(micro_batch.rollouts, output, fresh.get("ref_logprobs"))
        self.results.add_loss(part)


def _sequences_to_train(batch: TrainBatch, objectives: Sequence[Objective]) -> Sequences:
    """Skips a group whose advantages are all 0, if the loss is 0 there. Its tokens still count in the average."""
    sequences = {}
    first_index = 0
    for group in batch.groups:
        if group.has_signal or not objectives[group.algorithm].zero_on_flat:
            for index, rollout in enumerate(group.rollouts, first_index):
                sequences[index] = to_sequences(rollout)
        first_index += len(group.rollouts)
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
