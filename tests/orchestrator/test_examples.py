from collections import Counter

import pytest

from orchestrator.examples import Examples
from rl_core.config import Buffer
from support.batches import group_of


def picks(examples, count):
    return [examples.take() for _ in range(count)]


def test_each_pass_has_every_example_once_in_an_order_set_by_the_seed():
    first, again, other = ([pick.row for pick in picks(Examples([20], [1], seed, Buffer()), 40)] for seed in (0, 0, 1))
    assert first == again != other
    assert sorted(first[:20]) == sorted(first[20:]) == list(range(20))
    assert first[:20] != first[20:]


def test_environments_follow_their_weights_in_every_stretch():
    envs = [pick.env for pick in picks(Examples([5, 1000], [0.75, 0.25], 0, Buffer()), 200)]
    assert {sum(envs[start : start + 8]) for start in range(190)} == {2}


def visits(buffer, rewards, count=4000):
    """How often each row is picked, as a share of row 0's picks."""
    examples, counts = Examples([len(rewards)], [1], 0, buffer), Counter()
    for _ in range(count):
        pick = examples.take()
        counts[pick.row] += 1
        examples.note(pick, group_of(*rewards[pick.row]), (0, 1))
    return [counts[row] / counts[0] for row in range(len(rewards))]


def test_flat_examples_are_revisited_at_their_fractions():
    buffer = Buffer(online_difficulty_filtering=True, easy_fraction=0.1, hard_fraction=0.4)
    assert visits(buffer, [(0, 1), (1, 1), (0, 0)]) == pytest.approx([1, 0.1, 0.4], abs=0.03)


def test_thresholds_set_aside_examples_that_vary_too():
    buffer = Buffer(easy_threshold=0.9, hard_threshold=0.1, easy_fraction=0, hard_fraction=0)
    assert visits(buffer, [(0, 1), (0.9, 1), (0, 0.1), (0.5, 0.5)]) == pytest.approx([1, 0, 0, 1], abs=0.01)


def test_examples_still_come_when_all_are_set_aside_for_good():
    assert min(visits(Buffer(online_difficulty_filtering=True, hard_fraction=0), [(0, 0)] * 3, 300)) > 0.5
