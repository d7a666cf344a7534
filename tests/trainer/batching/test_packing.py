import random

import pytest

from rl_core.messages import Rollout, TrainRollout, Turn
from trainer.batching.flops import FlopsModel
from trainer.batching.packing import TokenSequence, partition, to_sequences

WORK = FlopsModel(per_token=1, per_sampled_token=0, per_attended_pair={})


def test_a_turn_that_extends_its_history_joins_the_sequence_and_one_that_rewrites_it_does_not():
    turns = [([1, 2], [3]), ([1, 2, 3, 4], [5, 6]), ([1, 2, 9], [7])]
    rollout = Rollout([Turn(prompt, sampled, [], "stop", 0) for prompt, sampled in turns], reward=0)
    assert to_sequences(TrainRollout.of(rollout)) == [
        TokenSequence([1, 2, 3, 4, 5, 6], [2, 4, 5]),
        TokenSequence([1, 2, 9, 7], [3]),
    ]


def rollout(*rows):
    return [TokenSequence([*row, 0], [len(row)]) for row in rows]


def positions(rollouts, micro_batch, layout):
    rows = [tuple(sequence.inputs) for number in micro_batch for sequence in rollouts[number]]
    return {
        "tree": len({row[: end + 1] for row in rows for end in range(len(row))}),
        "flat": sum(map(len, rows)),
        "padded": max(map(len, rows)) * len(rows),
    }[layout]


@pytest.mark.parametrize("layout", ["tree", "flat", "padded"])
def test_every_rollout_is_dealt_once_within_the_budget(layout):
    rng = random.Random(0)
    for _ in range(300):
        rollouts = {
            number: rollout(*(rng.choices(range(2), k=rng.randint(1, 50)) for _ in range(rng.randint(1, 3))))
            for number in range(rng.randint(1, 20))
        }
        ranks, budget = rng.randint(1, 4), rng.randint(1, 300)
        dealt = partition(rollouts, ranks, budget, layout, WORK)
        assert len(dealt) == ranks
        micro_batches = [each for share in dealt for each in share]
        assert sorted(number for each in micro_batches for number in each) == list(rollouts)
        assert all(positions(rollouts, each, layout) <= budget for each in micro_batches if len(each) > 1)


def test_micro_batches_are_cut_between_groups_where_that_is_possible():
    rollouts = {number: rollout([number % 3] * 100 + [number] * 10) for number in range(12)}
    [micro_batches] = partition(rollouts, 1, 310, "tree", WORK)
    assert [sorted(each) for each in micro_batches] == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]


def test_ranks_are_balanced_by_cost_and_not_by_count():
    rollouts = {0: rollout([0] * 400)} | {number: rollout([1] * 300 + [number] * 10) for number in range(1, 11)}
    assert partition(rollouts, 2, 10_000, "tree", WORK) == [[[0]], [list(range(1, 11))]]


def test_work_counts_attention_within_the_window():
    work = FlopsModel(per_token=1000, per_sampled_token=100, per_attended_pair={float("inf"): 10, 3: 1})
    assert work.flops([(1, 5)], sampled=2) == 4 * 1000 + 2 * 100 + 10 * (2 + 3 + 4 + 5) + (2 + 3 + 3 + 3)


def test_every_sampled_token_is_trained_after_just_the_prompt_that_the_sampler_saw():
    rng = random.Random(0)
    for _ in range(300):
        turns, history = [], []
        for _ in range(rng.randint(1, 6)):
            kept = rng.choice([len(history), rng.randint(0, len(history))])
            prompt = history[:kept] + rng.choices(range(3), k=rng.randint(0 if kept else 1, 4))
            turns.append(Turn(prompt, rng.choices(range(3), k=rng.randint(1, 4)), [], "stop", 0))
            history = prompt + turns[-1].sampled_ids
        sequences = to_sequences(TrainRollout.of(Rollout(turns, reward=0)))
        assert [sequence.ids[: position + 1] for sequence in sequences for position in sequence.sampled] == [
            turn.prompt_ids + turn.sampled_ids[: count + 1] for turn in turns for count in range(len(turn.sampled_ids))
        ]
