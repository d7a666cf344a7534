"""Turns rollouts into token sequences, and partitions them over the ranks and into micro-batches. No tensors here."""

from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Literal

from rl_core.messages import TrainRollout
from rl_core.prefixes import common_prefix_length
from rl_core.sizes import SHARED_TOKEN_WEIGHT
from trainer.batching.flops import FlopsModel, Span

# "tree" computes shared tokens once. "flat" packs sequences end to end. "padded" gives each a padded row.
Layout = Literal["tree", "flat", "padded"]
BISECTION_STEPS = 40


@dataclass
class TokenSequence:
    """Holds tokens that the model reads in one go, and says which of them are trained."""

    ids: list[int]
    sampled: list[int]  # the positions in `ids` that the policy chose
    from_environment: list[int] = field(default_factory=list)  # the positions of the environment's trained tokens

    @property
    def inputs(self) -> list[int]:
        """The last token is only ever predicted, so it is no input."""
        return self.ids[:-1]


@dataclass
class MicroBatch:
    """Holds the whole rollouts that one rank puts through one forward and one backward pass."""

    rollouts: list[int]  # their indices in the batch
    sequences: list[TokenSequence]

    @property
    def is_filler(self) -> bool:
        return not self.rollouts


# A rank that has no work left runs this, when it must still join the other ranks' passes.
FILLER = MicroBatch(rollouts=[], sequences=[TokenSequence([0, 0, 0], sampled=[2])])


def to_sequences(rollout: TrainRollout) -> list[TokenSequence]:
    """A turn whose prompt extends the tokens so far continues their sequence. Any other starts a new one."""
    sequences: list[TokenSequence] = []
    for turn in rollout.turns:
        if not sequences:
            sequences.append(TokenSequence(ids=[], sampled=[]))
        elif turn.kept < len(sequences[-1].ids):
            sequences.append(TokenSequence(ids=sequences[-1].ids[: turn.kept], sampled=[]))
        sequence = sequences[-1]
        sequence.ids += turn.new_prompt_ids
        for span in turn.environment_spans:
            sequence.from_environment += range(span.start, span.end)
        sequence.sampled += range(len(sequence.ids), len(sequence.ids) + len(turn.sampled_ids))
        sequence.ids += turn.sampled_ids
    return sequences


@dataclass
class _RolloutCost:
    """Says what a rollout costs when it comes first, and when it shares a prefix with the rollout before it."""

    index: int
    lengths: list[int]  # of its sequences' inputs
    tokens_first: float
    tokens_following: float
    flops_first: float
    flops_following: float


def partition(
    rollouts: dict[int, list[TokenSequence]], ranks: int, budget: int, layout: Layout, flops_model: FlopsModel
) -> list[list[list[int]]]:
    """Returns each rank's micro-batches, as lists of rollouts. None is split, so one above the budget goes alone."""
    costs = _sorted_costs(rollouts, layout, flops_model)
    split = _split_in_turn if layout == "padded" else _split_evenly
    return [_cut_into_micro_batches(share, budget, layout) for share in split(costs, ranks)]


def _sorted_costs(
    rollouts: dict[int, list[TokenSequence]], layout: Layout, flops_model: FlopsModel
) -> list[_RolloutCost]:
    """For a tree, rollouts with the same prefix become neighbours. Otherwise the longest come first."""
    inputs = {index: [sequence.inputs for sequence in sequences] for index, sequences in rollouts.items()}
    if layout == "tree":
        order = sorted(inputs, key=lambda index: inputs[index])
    else:
        order = sorted(inputs, key=lambda index: -max(map(len, inputs[index])))

    costs = []
    neighbour: list[int] = []  # the first sequence of the rollout before
    for index in order:
        rows = inputs[index]
        spans_following = []
        for before, row in pairwise([neighbour, *rows]):
            shared = common_prefix_length(before, row) if layout == "tree" else 0
            spans_following.append(Span(shared, len(row)))
        spans_first = [Span(0, len(rows[0])), *spans_following[1:]]

        sampled = sum(len(sequence.sampled) + len(sequence.from_environment) for sequence in rollouts[index])
        cost = _RolloutCost(
            index=index,
            lengths=[len(row) for row in rows],
            tokens_first=_budget_used(spans_first),
            tokens_following=_budget_used(spans_following),
            flops_first=flops_model.flops(spans_first, sampled),
            flops_following=flops_model.flops(spans_following, sampled),
        )
        costs.append(cost)
        neighbour = rows[0]
    return costs


def _budget_used(spans: list[Span]) -> float:
    """A shared token takes a little memory too, since attention copies its key and value."""
    return sum(span.end - span.start + span.start * SHARED_TOKEN_WEIGHT for span in spans)


def _split_in_turn(costs: list[_RolloutCost], ranks: int) -> list[list[_RolloutCost]]:
    """Padded rollouts are sorted by length, so this gives every rank some of each length."""
    return [costs[rank::ranks] for rank in range(ranks)]


def _split_evenly(costs: list[_RolloutCost], ranks: int) -> list[list[_RolloutCost]]:
    """Cuts the list into a share for each rank, so that the busiest has the least to do. It bisects on that load."""
    running_flops = [0.0, *accumulate(cost.flops_following for cost in costs)]

    def boundaries(max_load: float) -> list[int]:
        """Gives each rank in turn as many rollouts as the load allows."""
        cuts = [0]
        for _ in range(ranks):
            start = cuts[-1]
            unshared = costs[start].flops_first - costs[start].flops_following if start < len(costs) else 0
            end = bisect_left(running_flops, running_flops[start] + max_load - unshared) - 1
            cuts.append(max(start, end))
        return cuts

    too_little = 0.0
    enough = 1 + 2 * sum(cost.flops_first for cost in costs)
    for _ in range(BISECTION_STEPS):
        load = (too_little + enough) / 2
        if boundaries(load)[-1] == len(costs):
            enough = load
        else:
            too_little = load
    return [costs[start:end] for start, end in pairwise(boundaries(enough))]


def _cut_into_micro_batches(costs: list[_RolloutCost], budget: int, layout: Layout) -> list[list[int]]:
    micro_batches = []
    start = 0
    while start < len(costs):
        end = _end_within_budget(costs, start, budget, layout)
        if end < len(costs):
            # What is shared across a cut is computed twice, so step back by up to half, to where that is least.
            candidates = range(end, (start + end) // 2, -1)
            end = min(candidates, key=lambda cut: costs[cut].tokens_first - costs[cut].tokens_following)
        micro_batches.append([cost.index for cost in costs[start:end]])
        start = end
    return micro_batches


def _end_within_budget(costs: list[_RolloutCost], start: int, budget: int, layout: Layout) -> int:
    """Returns the first rollout that does not fit in a micro-batch which begins at `start`."""
    tokens = costs[start].tokens_first
    rows = len(costs[start].lengths)
    padded_width = max(costs[start].lengths)
    for end in range(start + 1, len(costs)):
        tokens += costs[end].tokens_following
        rows += len(costs[end].lengths)
        size = rows * padded_width if layout == "padded" else tokens
        if size > budget:
            return end
    return len(costs)
