import pytest

from orchestrator.health import symptoms

RISING, STEADY = [step / 100 for step in range(50)], [0.1] * 50


@pytest.mark.parametrize(
    ("levels", "entropies", "truncated", "found"),
    [
        (RISING, STEADY, STEADY, set()),
        (STEADY, STEADY, STEADY, {"plateau"}),
        (STEADY[:49], STEADY, STEADY, set()),
        (RISING, [2] * 5 + STEADY, STEADY, {"entropy"}),
        (RISING, STEADY, RISING, {"truncation"}),
        ([0.97] * 50, [2] * 5 + STEADY, STEADY, set()),  # solved
    ],
)
def test_symptoms(levels, entropies, truncated, found):
    assert symptoms(levels, entropies, truncated).keys() == found
