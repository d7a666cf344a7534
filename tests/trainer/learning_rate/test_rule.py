import random

import pytest

from trainer.learning_rate.rule import FIRST_RATE, MAX_RATE, has_enough_signal, next_rate


@pytest.mark.parametrize(
    ("divergence", "enough_signal", "factor"),
    [
        (1, True, 1),
        (1 / 4, True, 2**0.5),  # twice the rate would meet the target
        (1e-6, True, 1.5),
        (1e-6, False, 1),
        (4, True, 0.5**0.5),
        (4, False, 1),
        (400, True, 0.1),  # at a tenth of the rate, it is 4 times the target
        (400, False, 0.1),
        (0, True, 1),
    ],
)
def test_the_next_rate_for_a_target_of_1(divergence, enough_signal, factor):
    assert next_rate(1e-4, divergence, 1, enough_signal) == pytest.approx(1e-4 * factor)


@pytest.mark.parametrize("right_rate", [1e-6, 1e-5, 1e-4, 5e-4])
def test_it_finds_the_right_rate_within_the_warm_up_whatever_the_models_scale(right_rate):
    rate = FIRST_RATE
    for _ in range(12):
        rate = next_rate(rate, (rate / right_rate) ** 2, 1, enough_signal=True)
    assert rate == pytest.approx(right_rate, rel=0.01)


def test_no_measurement_raises_the_rate_past_the_ceiling_or_on_little_signal():
    rng = random.Random(0)
    rate = FIRST_RATE
    for _ in range(2000):
        enough_signal = rng.random() < 0.5
        new_rate = next_rate(rate, 10 ** rng.uniform(-9, 2), 1, enough_signal)
        assert 0 < new_rate <= (MAX_RATE if enough_signal else rate)
        rate = new_rate


def test_one_lucky_group_or_a_small_share_is_little_signal():
    assert [has_enough_signal(count, 4) for count in (0, 1, 2)] == [False, False, True]
    assert [has_enough_signal(count, 64) for count in (2, 15, 16)] == [False, False, True]
