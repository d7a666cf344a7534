import random

import pytest

from rl.compare.reach import Crossing, Target, choose_target, find_crossing, tokens_to_reach
from support.curves import curve

RISING = curve([0.2, 0.4, 0.8])
FLAT = curve([0.2, 0.21, 0.21])


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([0.2, 0.4, 0.8], Crossing(1500, 1000, 2000)),
        ([0.2, 0.4, 0.5], Crossing(None, 2000, None)),
        ([0.2, 0.4, 0.58], Crossing(None, 1000, None)),  # noise may hide a crossing
        ([0.2, 0.4, 0.6], Crossing(2000, 1000, None)),
        ([0.2, 0.62, 0.5, 0.7], Crossing(2500, 0, 3000)),  # one lucky eval
        ([0.2, 1.0, 0.1], Crossing(500, 0, 1000)),  # a real peak
        ([0.7, 0.8], Crossing(0, 0, 0)),
    ],
)
def test_a_crossing_of_0_6_lies_between_the_evals_that_are_sure(rewards, expected):
    assert find_crossing(curve(rewards), 0.6) == expected


def test_without_an_eval_at_step_0_a_crossing_may_lie_anywhere_before_the_first():
    assert find_crossing(curve([0.2, 0.8])[1:], 0.6) == Crossing(1000, 0, 1000)


def test_any_crossing_lies_within_its_bounds():
    rng = random.Random(0)
    for _ in range(200):
        points = curve([rng.randint(0, 40) / 40 for _ in range(rng.randint(1, 6))])
        crossing = find_crossing(points, rng.randint(0, 40) / 40)
        if crossing.tokens is None:
            assert crossing.latest is None
        else:
            latest = points[-1].tokens if crossing.latest is None else crossing.latest
            assert crossing.earliest <= crossing.tokens <= latest


def test_seeds_that_never_reach_the_target_count_as_the_slowest():
    most = tokens_to_reach({0: curve([0.2, 1.0]), 1: RISING, 2: FLAT}, Target(0.6))
    assert (most.tokens, most.reached, most.earliest, most.latest) == (1500, 2, 0, None)
    half = tokens_to_reach({0: RISING, 1: FLAT}, Target(0.6))
    assert (half.tokens, half.reached) == (None, 1)


def test_the_target_is_most_of_the_gain_of_the_first_arm_that_learns():
    arms = {"frozen": {0: FLAT}, "good": {0: RISING, 1: curve([0.2, 0.6])}, "best": {0: curve([0.2, 1.0])}}
    assert choose_target(arms) == Target(pytest.approx(0.2 + 0.8 * 0.5), "good")
    assert choose_target({"frozen": {0: FLAT}, "one eval": {0: RISING[-1:]}}) is None
