import random

import pytest

from rl.statistics import difference, is_clearly_above, paired_interval


def test_the_interval_is_students_over_seeds():
    baseline = {seed: dict.fromkeys("abcdefgh", 0.0) for seed in range(3)}
    found = difference({seed: dict.fromkeys("abcdefgh", 0.1 * (seed + 1)) for seed in range(3)}, baseline)
    assert found.interval == pytest.approx((-0.0484, 0.4484), abs=1e-4)  # 0.2, and 4.303 x 0.1 / sqrt(3)
    assert found.verdict == "within noise"


def test_seeds_that_agree_on_one_lucky_example_show_no_difference():
    baseline = {seed: dict.fromkeys(range(200), 1.0) for seed in range(3)}
    assert difference({seed: each | {0: 0.0} for seed, each in baseline.items()}, baseline).verdict == "within noise"


def test_equal_arms_are_rarely_told_apart_and_unequal_ones_nearly_always():
    rng = random.Random(0)

    def arm(rate):
        rates = [rng.gauss(rate, 0.03) for _ in range(3)]
        return {seed: {n: float(rng.random() < own) for n in range(100)} for seed, own in enumerate(rates)}

    assert sum(difference(arm(0.5), arm(0.5)).verdict != "within noise" for _ in range(400)) <= 20
    assert sum(difference(arm(0.2), arm(0.8)).verdict == "worse" for _ in range(50)) >= 48


def test_examples_that_seeds_share_count_once():
    rng, baseline = random.Random(0), {seed: dict.fromkeys(range(100), 0.0) for seed in range(10)}
    arms = (dict.fromkeys(baseline, dict(enumerate(rng.choices((-1, 1), k=100)))) for _ in range(200))  # noqa: RUF024
    assert sum(difference(arm, baseline).verdict != "within noise" for arm in arms) <= 20


@pytest.mark.parametrize("seeds", [1, 3])
@pytest.mark.parametrize("score", [0.0, 1.0])
def test_arms_that_agree_on_every_example_still_get_an_interval(seeds, score):
    scores = {seed: dict.fromkeys(range(9), score) for seed in range(seeds)}
    # Nine zeros, 1 and -1 have a variance of 0.2, and 2.228 x sqrt(0.2 / 11) is 0.3004.
    assert difference(scores, scores).interval == pytest.approx((-0.3004, 0.3004), abs=1e-4)


def test_winning_both_of_two_examples_is_within_noise():
    assert difference({0: {"a": 1.0, "b": 1.0}}, {0: {"a": 0.0, "b": 0.0}}).verdict == "within noise"


@pytest.mark.parametrize("scale", [0.001, 1, 100])
def test_one_seeds_interval_covers_a_rare_gain_on_any_scale(scale):
    rng, baseline = random.Random(0), {n: scale * (n == 0) for n in range(32)}
    arms = ({n: max(score, scale * (rng.random() < 0.03)) for n, score in baseline.items()} for _ in range(200))
    intervals = [difference({0: arm}, {0: baseline}).interval for arm in arms]
    assert sum(low <= scale * 0.03 * 31 / 32 <= high for low, high in intervals) >= 190
    assert max(high - low for low, high in intervals) < scale / 2


def test_a_gain_that_was_picked_from_many_must_be_larger():
    """Twelve gains and two losses in 100 pairs lie 2.5 standard errors out. The best of 20 needs 3.02."""
    before = {0: {n: float(n < 2) for n in range(100)}}
    after = {0: {n: float(2 <= n < 14) for n in range(100)}}
    assert is_clearly_above(after, before)
    assert not is_clearly_above(after, before, tries=20)
    assert not is_clearly_above(before, after)


@pytest.mark.parametrize(("examples", "gains", "losses"), [(32, 0.02, 0.0), (32, 0.2, 0.1), (300, 0.1, 0.05)])
def test_a_paired_interval_covers_the_true_difference_19_times_in_20(examples, gains, losses):
    rng, weights = random.Random(0), [gains, losses, 1 - gains - losses]
    intervals = [paired_interval(rng.choices([1, -1, 0], weights, k=examples), 1) for _ in range(600)]
    assert sum(low <= gains - losses <= high for low, high in intervals) >= 0.935 * 600


def test_a_paired_interval_is_close_to_bonett_and_prices():
    """For 30 gains and 10 losses in 200 pairs, their formula gives 0.099 plus or minus 0.0614."""
    assert paired_interval([1] * 30 + [-1] * 10 + [0] * 160, 1) == pytest.approx((0.0376, 0.1604), abs=1e-3)
