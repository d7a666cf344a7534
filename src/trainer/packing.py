"""Turns rollouts into token sequences, and deals them out as micro-batches. No tensors here."""

from collections.abc import Sequence
from dataclasses import dataclass

from rl_core.messages import Turn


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


def cost(lengths: Sequence[int], packed: bool) -> int:
    """Positions that go through the model: sequences end to end, or else one padded row each."""
    return sum(lengths) if packed else len(lengths) * max(lengths, default=0)


def deal(lengths: dict[int, list[int]], ranks: int, budget: int, packed: bool) -> list[list[list[int]]]:
    """For each rank, micro-batches of rollout numbers, given the lengths of each rollout's sequences.

    A rollout is never split, so one above the budget is a micro-batch alone. Every pass is a collective
    under FSDP, so ranks get equally many micro-batches, some of them empty.
    """
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for rollout in sorted(lengths, key=lambda rollout: -sum(lengths[rollout])):
        rank = loads.index(min(loads))
        shares[rank].append(rollout)
        loads[rank] += sum(lengths[rollout])

    dealt = []
    for share in shares:
        bins: list[tuple[list[int], list[int]]] = []  # the rollouts, and their sequences' lengths
        for rollout in share:
            home = next((each for each in bins if cost(each[1] + lengths[rollout], packed) <= budget), None)
            if home is None:
                bins.append(home := ([], []))
            home[0].append(rollout)
            home[1].extend(lengths[rollout])
        dealt.append([rollouts for rollouts, _ in bins])
    most = max(map(len, dealt))
    return [micro_batches + [[] for _ in range(most - len(micro_batches))] for micro_batches in dealt]
