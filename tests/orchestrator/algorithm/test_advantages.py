import numpy as np
import pytest

from orchestrator.algorithm import advantages
from rl_core.algorithm.advantage import Estimator
from rl_core.errors import RunError
from rl_core.messages import Batch, Group, Rollout, TrainBatch, Turn
from support.batches import group_of
from trainer.tokens.batch import TokenBatch


def group_with_turns(*turn_rewards, rewards):
    """Each turn has two tokens."""
    rollouts = []
    for by_turn, reward in zip(turn_rewards, rewards, strict=True):
        rollouts.append(Rollout([Turn([1], [2, 3], [-1.0, -1.0], "stop", 0, each) for each in by_turn], reward))
    return Group("task", 0, rollouts)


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


def test_discounted_returns_are_standardised_over_all_turns_of_the_group():
    group = group_with_turns([0.5, None], [0.0, None], rewards=[0.5, 1.0])
    # The returns are 0.5 + 0.5 * 0, 0, 0 + 0.5 * 1 and 1. Their mean is 0.5, and their variance 1 / 6.
    first, second = advantages.discounted([group], gamma=0.5)[0]
    assert (first, second) == (pytest.approx([0, -(1.5**0.5)], abs=1e-4), pytest.approx([0, 1.5**0.5], abs=1e-4))


def test_discounted_returns_teach_nothing_where_all_rollouts_did_alike():
    assert advantages.discounted([group_with_turns([0.2, None], [0.2, None], rewards=[1, 1])]) == [[[0, 0], [0, 0]]]


def test_an_advantage_may_be_by_rollout_by_turn_or_by_token():
    group = group_with_turns([None, None], [None, None], [None, None], rewards=[0, 0, 0])
    Estimator("mine", lambda groups: [[2, (1, 3), [np.array([0, 4]), 1]]]).assign([group])
    assert [rollout.advantage for rollout in group.rollouts] == [2, 2, 1.5]
    tokens = TokenBatch.of(TrainBatch.of(Batch(1, [group])))
    assert tokens.per_token["advantages"].tolist() == [2, 2, 2, 2, 1, 1, 3, 3, 0, 4, 1, 1]


def test_advantages_that_cancel_within_a_rollout_are_still_signal():
    group = group_with_turns([None, None], rewards=[0])
    Estimator("mine", lambda groups: [[[1, -1]]]).assign([group])
    assert (group.rollouts[0].advantage, group.has_signal) == (0, True)


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (None, "For the 1 groups it gave None"),
        ([1.0], "For the 2 rollouts of a group it gave 1.0"),
        ([[1.0]], "For the 2 rollouts of a group it gave a list of 1"),
        ([[1.0, float("nan")]], "nan, which is no finite number"),
        ([[1.0, "2"]], "'2', which is no finite number"),
        ([[1.0, [1, 2]]], "For the 1 turns of a rollout it gave a list of 2"),
        ([[1.0, [[1, 2]]]], "For the 1 tokens of a turn it gave a list of 2"),
    ],
)
def test_a_result_of_the_wrong_shape_or_not_finite_is_refused(result, cause):
    with pytest.raises(RunError, match=f"a finite number for each rollout.*{cause}"):
        Estimator("mine", lambda groups: result).assign([group_of(0, 1)])


def test_an_advantage_cannot_change_the_reward_that_is_logged():
    def mine(groups):
        groups[0].rollouts[0].reward = 5
        return [groups[0].rewards]

    Estimator("mine", mine).assign([group := group_of(0, 1)])
    assert (group.rewards, group.rollouts[0].advantage) == ([0, 1], 5)


@pytest.mark.parametrize(("value", "cause"), [({1, 2}, "it holds a set"), ([{7: 0.5}], "the key 7 is no text")])
def test_an_advantages_state_must_be_data_that_json_leaves_as_it_is(value, cause):
    def mine(groups, state):
        state["seen"] = value
        return [groups[0].rewards]

    with pytest.raises(RunError, match=cause):
        Estimator("mine", mine).assign([group_of(0, 1)])


def test_a_failed_rollout_is_lowered_to_the_lowest_mean_and_not_to_the_lowest_token():
    group = group_with_turns([None], [None], rewards=[0, 0])
    group.rollouts[1].error = "it crashed"
    Estimator("mine", lambda groups: [[[[6, -8]], [[3, 1]]]]).assign([group])
    assert [rollout.turns[0].advantages for rollout in group.rollouts] == [[6, -8], [0, -2]]
