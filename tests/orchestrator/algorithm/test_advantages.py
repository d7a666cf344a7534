import pytest

from orchestrator.algorithm import advantages
from orchestrator.algorithm.assign import load_advantage
from rl_core.errors import RunError
from rl_core.launch import Launch
from rl_core.sizes import Sizes
from support.batches import group_of


def launch_in(folder):
    return Launch(str(folder), "", "", {}, "cpu", "cpu", "float32", Sizes())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("grpo", [1.5, -0.5, -0.5, -0.5]),
        ("max_rl", [3, -1, -1, -1]),
        ("mean", [0.75, -0.25, -0.25, -0.25]),
        ("leave_one_out", [1, -1 / 3, -1 / 3, -1 / 3]),
        ("batch_std", [2.0688, -0.6896, -0.6896, -0.6896]),  # the variance is (1.03 - 1.3 ** 2 / 7) / 6
    ],
)
def test_advantages_are_those_worked_out_by_hand_and_exactly_0_in_a_flat_group(name, expected):
    varied, flat = getattr(advantages, name)([group_of(1, 0, 0, 0), group_of(0.1, 0.1, 0.1)])
    assert varied == pytest.approx(expected, abs=1e-4)
    assert flat == [0, 0, 0]


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [((0.5, 1.0), [-1 / 3, 1 / 3]), ((-1, -1, 1, -1), [-1, -1, 3, -1]), ((-3, -1), [-1, 1]), ((-1, 1), [-1, 1])],
)
def test_max_rl_favours_the_better_rollout_whatever_the_signs_of_the_rewards(rewards, expected):
    assert advantages.max_rl([group_of(*rewards)])[0] == pytest.approx(expected, abs=1e-4)


def test_the_length_penalty_prefers_the_shorter_of_two_right_answers():
    group = group_of(1, 1)
    group.rollouts[1].turns[0].sampled_ids *= 4
    assert advantages.length_penalty([group], weight=0.4)[0] == pytest.approx([0.15, -0.15])  # rewards 0.9 and 0.6


@pytest.mark.parametrize("result", ["None", "[1.0, 2.0]", "[[1.0]]", "[[1.0, float('nan')]]"])
def test_a_result_of_the_wrong_shape_or_not_finite_is_refused(tmp_path, result):
    (tmp_path / "a.py").write_text(f"def mine(groups):\n    return {result}\n")
    with pytest.raises(RunError, match="a finite number for each rollout"):
        load_advantage(f"{tmp_path}/a.py:mine", {}, launch_in(tmp_path), None)([group_of(0, 1)])


def test_an_advantage_cannot_change_the_reward_that_is_logged(tmp_path):
    (tmp_path / "a.py").write_text(
        "def mine(groups):\n    groups[0].rollouts[0].reward = 5\n    return [groups[0].rewards]"
    )
    load_advantage(f"{tmp_path}/a.py:mine", {}, launch_in(tmp_path), None)([group := group_of(0, 1)])
    assert (group.rewards, group.rollouts[0].advantage) == ([0, 1], 5)
