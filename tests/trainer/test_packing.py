import random

import pytest

from rl_core.messages import Turn
from trainer.packing import TokenSequence, deal, to_sequences


def test_a_turn_that_extends_its_history_joins_the_sequence_and_one_that_rewrites_it_does_not():
    turns = [([1, 2], [3]), ([1, 2, 3, 4], [5, 6]), ([1, 2, 9], [7])]
    assert to_sequences([Turn(prompt, sampled, [], "stop", 0) for prompt, sampled in turns]) == [
        TokenSequence([1, 2, 3, 4, 5, 6], [2, 4, 5]),
        TokenSequence([1, 2, 9, 7], [3]),
    ]


@pytest.mark.parametrize("packed", [True, False])
def test_every_rollout_is_dealt_once_within_the_budget_and_ranks_keep_in_step(packed):
    rng = random.Random(0)
    for _ in range(300):
        lengths = {number: rng.choices(range(1, 50), k=rng.randint(1, 3)) for number in range(rng.randint(0, 20))}
        ranks, budget = rng.randint(1, 4), rng.randint(1, 300)
        dealt = deal(lengths, ranks, budget, packed)
        assert len(dealt) == ranks
        assert len({len(share) for share in dealt}) == 1
        micro_batches = [each for share in dealt for each in share]
        assert sorted(rollout for each in micro_batches for rollout in each) == list(lengths)
        for each in (each for each in micro_batches if len(each) > 1):
            rows = [length for rollout in each for length in lengths[rollout]]
            assert (sum(rows) if packed else max(rows) * len(rows)) <= budget
