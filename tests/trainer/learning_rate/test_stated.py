import pytest

from rl_core.config import Optimizer
from trainer.learning_rate.stated import StatedRate


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("none", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.85355, 0.5, 0.14645]),
    ],
)
def test_the_learning_rate_warms_up_then_decays(decay, expected):
    rate = StatedRate([1.0], 6, Optimizer(warmup_steps=2, decay=decay))
    assert [rate.begin_step(step) for step in range(1, 7)] == pytest.approx(expected, abs=1e-5)


def test_the_last_replayed_rate_holds():
    rate = StatedRate([4.0, 3.0, 5.0], 5, Optimizer(warmup_steps=2))
    assert [rate.begin_step(step) for step in range(1, 6)] == [2, 3, 5, 5, 5]
