import math
import random

import pytest

from rl.compare.curves import Fall, Point, compare_curves, find_falls
from support.curves import curve


def test_with_equal_steps_the_mean_is_that_of_the_evals_after_step_0():
    means = compare_curves({0: curve([0.2, 0.7, 0.8, 0.9])}, {0: curve([0.2, 0.3, 0.6, 0.9])})
    assert (means.reward, means.baseline_reward, means.difference.mean) == pytest.approx((0.8, 0.6, 0.2))
    assert (means.tokens, means.difference.verdict) == ((1000, 3000), "better")


def test_larger_batches_are_read_at_the_same_tokens_and_not_at_the_same_steps():
    means = compare_curves({0: curve([0.1, 0.4, 0.7, 0.9], spacing=1500)}, {0: curve([0.1, 0.3, 0.5, 0.7])})
    assert means.tokens == (1500, 3000)
    assert (means.reward, means.baseline_reward) == pytest.approx((0.55, 0.55))  # both have 0.4, and then 0.7


@pytest.mark.parametrize("spacing", [250, 500, 1100, 2000, 3000, 4000])
def test_one_curve_is_level_with_itself_however_often_it_is_evaluated(spacing):
    def evaluated(every):
        return {0: curve([0.9 - 0.7 * math.exp(-n * every / 700) for n in range(5)], every)}

    assert abs(compare_curves(evaluated(spacing), evaluated(1000)).difference.mean) < 0.015


def test_curves_that_do_not_overlap_in_some_seed_are_not_compared():
    whole = curve([0.2, 0.5, 0.8])
    assert compare_curves({0: whole, 1: curve([0.2, 0.0], spacing=300)}, {0: whole, 1: whole}) is None
    assert compare_curves({1: whole}, {0: whole}) is None


def test_a_fall_is_found_in_the_one_seed_that_has_it():
    curves = {0: curve([0.2, 0.8, 0.79]), 1: curve([0.2, 0.8, 0.3]), 2: curve([0.5, 0.51, 0.1]), 3: curve([0.2])}
    assert find_falls(curves) == {1: Fall(1, 0.8, 0.3, rose_first=True), 2: Fall(1, 0.51, 0.1, rose_first=False)}


def test_noise_on_a_plateau_is_rarely_a_fall_or_a_difference():
    rng = random.Random(0)

    def noisy_arm(spacing):
        def noisy_eval(step):
            return Point(step, step * spacing, {n: float(rng.random() < 0.6) for n in range(40)})

        return {seed: [noisy_eval(step) for step in range(8)] for seed in range(2)}

    pairs = [(noisy_arm(1000), noisy_arm(rng.randint(300, 3000))) for _ in range(100)]
    assert sum(bool(find_falls(arm)) for arm, _ in pairs) <= 5
    assert sum(compare_curves(*pair).difference.verdict != "within noise" for pair in pairs) <= 5
