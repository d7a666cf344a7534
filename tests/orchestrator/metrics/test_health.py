import pytest

from orchestrator.metrics.health import rising_mismatch, symptoms

RISING, STEADY = [step / 100 for step in range(50)], [0.1] * 50


@pytest.mark.parametrize(
    ("rewards", "entropies", "truncated", "topics"),
    [
        (RISING, STEADY, STEADY, set()),
        (STEADY, STEADY, STEADY, {"plateau"}),
        (STEADY[:49], STEADY, STEADY, set()),
        (RISING, [2] * 5 + STEADY, STEADY, {"entropy"}),
        (RISING, STEADY, RISING, {"truncation"}),
        ([0.97] * 50, [2] * 5 + STEADY, STEADY, set()),  # solved
    ],
)
def test_symptoms(rewards, entropies, truncated, topics):
    assert symptoms(rewards, entropies, truncated).keys() == topics


def test_only_a_lasting_rise_of_the_mismatch_is_reported_with_its_likely_cause():
    assert not rising_mismatch([1e-9] * 10 + [0.5] * 4, stale=False)
    assert not rising_mismatch([2e-3] * 20, stale=False)  # as in bf16
    assert not rising_mismatch([1e-9] * 10 + [0.01] * 5, stale=True)
    assert "No sample is stale" in rising_mismatch([1e-9] * 10 + [0.01] * 5, stale=False)["mismatch"]
    assert "max_staleness" in rising_mismatch([1e-3] * 10 + [0.2] * 5, stale=True)["mismatch"]
