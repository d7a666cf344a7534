"""Turns rollouts into token sequences, and deals them out as micro-batches. No tensors here."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal

from rl_core.messages import Turn
from rl_core.sizes import SHARED_TOKEN_WEIGHT
from trainer.batching.flops import FlopsModel
from trainer.batching.prefix_tree import common_length

# Shared tokens once; sequences end to end; or a padded row for each.
Layout = Literal["tree", "flat", "padded"]


@dataclass
class TokenSequence:
    ids: list[int]
    sampled: list[int]  # the positions in `ids` that the policy chose

    @property
    def inputs(self) -> list[int]:
        """The last token is only ever predicted."""
        return self.ids[:-1]


def to_sequences(turns: Sequence[Turn]) -> list[TokenSequence]:
    """A turn whose prompt extends the tokens so far continues their sequence. Any other starts a new one."""
    sequences: list[TokenSequence] = []
    for turn in turns:
        if not sequences or turn.prompt_ids[: len(sequences[-1].ids)] != sequences[-1].ids:
            sequences.append(TokenSequence([], []))
        sequence = sequences[-1]
        sequence.ids = turn.prompt_ids + turn.sampled_ids
        sequence.sampled += range(len(turn.prompt_ids), len(sequence.ids))
    return sequences


@dataclass
class _Piece:
    """A rollout in a line of them. Sizes are pairs: when it comes first, and when it follows its neighbour."""

    rollout: int
    rows: list[int]
    tokens: tuple[float, float]
    flops: tuple[float, float]


def partition(
    rollouts: dict[int, list[TokenSequence]], ranks: int, budget: int, layout: Layout, work: FlopsModel
) -> list[list[list[int]]]:
    """For each rank, micro-batches of rollout numbers. A rollout is never split: one above the budget goes alone."""
    line = _line_up(rollouts, layout, work)
    # Padded rows stand by length, so every rank takes some of each.
    shares = [line[rank::ranks] for rank in range(ranks)] if layout == "padded" else _split_evenly(line, ranks)
    return [_fill(share, budget, layout) for share in shares]


def _line_up(rollouts: dict[int, list[TokenSequence]], layout: Layout, work: FlopsModel) -> list[_Piece]:
    """In a tree, relatives stand side by side. Otherwise the longest come first."""
    inputs = {number: [sequence.inputs for sequence in sequences] for number, sequences in rollouts.items()}
    order = sorted(inputs, key=lambda number: inputs[number] if layout == "tree" else -max(map(len, inputs[number])))
    line, before = [], list[int]()
    for number in order:
        rows, share = inputs[number], layout == "tree"
        shared = [common_length(*pair) * share for pair in pairwise([before, *rows])]
        lengths, sampled = [len(row) for row in rows], sum(len(each.sampled) for each in rollouts[number])
        first, later = (list(zip(starts, lengths, strict=True)) for starts in ([0, *shared[1:]], shared))
        flops = work.flops(first, sampled), work.flops(later, sampled)
        line.append(_Piece(number, lengths, (_tokens(first), _tokens(later)), flops))
        before = rows[0]
    return line


def _tokens(spans: list[tuple[int, int]]) -> float:
    return sum(end - start + start * SHARED_TOKEN_WEIGHT for start, end in spans)


def _split_evenly(line: list[_Piece], ranks: int) -> list[list[_Piece]]:
    """Cuts the line where the busiest rank has the least to do."""
    totals = [0.0, *accumulate(piece.flops[1] for piece in line)]

    def cuts(limit: float) -> list[int]:
        found = [0]
        for _ in range(ranks):
            start = found[-1]
            extra = line[start].flops[0] - line[start].flops[1] if start < len(line) else 0
            found.append(max(start, bisect_left(totals, totals[start] + limit - extra) - 1))
        return found

    low, high = 0.0, 1 + 2 * sum(piece.flops[0] for piece in line)
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if cuts(middle)[-1] == len(line) else (middle, high)
    return [line[start:end] for start, end in pairwise(cuts(high))]


def _fill(line: list[_Piece], budget: int, layout: Layout) -> list[list[int]]:
    micro_batches, start = [], 0
    while start < len(line):
        end, tokens, rows = start + 1, line[start].tokens[0], len(line[start].rows)
        while end < len(line):
            tokens, rows = tokens + line[end].tokens[1], rows + len(line[end].rows)
            if (rows * max(line[start].rows) if layout == "padded" else tokens) > budget:
                # What is shared across a cut is computed twice, so step back to where that is least.
                end = min(range(end, (start + end) // 2, -1), key=lambda at: line[at].tokens[0] - line[at].tokens[1])
                break
            end += 1
        micro_batches.append([piece.rollout for piece in line[start:end]])
        start = end
    return micro_batches
