import pytest

from orchestrator.advantages import grpo
from support.batches import group_of


def test_grpo_standardises_each_group_and_gives_a_flat_one_exactly_nothing():
    varied, flat, alone = grpo([group_of(1, 0, 0, 0), group_of(0.1, 0.1, 0.1), group_of(5)])
    assert varied == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert (flat, alone) == ([0, 0, 0], [0])
