import pytest

from orchestrator.generation.serving import FullModelServing, LoraServing
from orchestrator.generation.weight_sync_check import compare
from rl_core.errors import RunError
from rl_core.messages import ProbeScores, Turn

TRAINER = ProbeScores(without_probe=[-1.0, -2.0], with_probe=[-1.5, -2.5])


def agreement(plain, probed):
    return compare([Turn([1], [2], [plain], "stop", 0)], [Turn([1], [3], [probed], "stop", 0)], TRAINER)


def test_rounding_passes():
    rounded = agreement(-1.03, -2.45)
    rounded.check(LoraServing())
    assert (rounded.noise, rounded.error, rounded.effect) == pytest.approx((0.03, 0.05, 0.5))


@pytest.mark.parametrize(
    ("plain", "probed", "message"),
    [
        (-1.0, -2.0, "does not apply adapters"),
        (-1.2, -2.0, "does not apply adapters"),  # even where the engines are noisy
        (-1.0, -2.45, "does not apply adapters"),  # a few layers are missing
        (-1.4, -2.9, "disagree before any training"),
    ],
)
def test_a_server_that_samples_other_weights_is_caught(plain, probed, message):
    with pytest.raises(RunError, match=message):
        agreement(plain, probed).check(LoraServing())


def test_the_advice_suits_a_full_fine_tune():
    with pytest.raises(RunError, match=r"does not apply weights .* may not reload all layers of this model: use LoRA"):
        agreement(-1.0, -2.0).check(FullModelServing())
