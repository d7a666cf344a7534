import math
from itertools import count, product
from statistics import fmean

import numpy as np
import pytest

from orchestrator.algorithm.advantages import max_rl
from orchestrator.rollouts.extra import needs_extra_rollouts, with_extra_rollouts
from support.batches import group_of
from support.instant import END, orchestrate
from support.runs import env

GROUP_SIZE = 3
EXTRA_ROLLOUTS = 4
ARM_REWARDS = [1, 0, 0]


@pytest.mark.parametrize(
    ("rewards", "reward_range", "expected"),
    [
        ((0, 0), (0, 1), True),
        ((0.1, 0.1), (0, 1), True),  # the format was right, and the answer never
        ((0, 0.1), (0, 1), False),
        ((1, 1), (0, 1), False),
        ((0, 0), (-1, 0), False),
        ((-1, -1), (-1, 0), True),
    ],
)
def test_only_a_group_that_is_flat_and_low_gets_extra_rollouts(rewards, reward_range, expected):
    group = group_of(*rewards)
    group.reward_range = reward_range
    assert needs_extra_rollouts(group) == expected


def test_a_group_whose_rollouts_have_all_failed_gets_none():
    group = group_of(0, 0)
    for rollout in group.rollouts:
        rollout.error = "it took more than 600 s"
    assert not needs_extra_rollouts(group)


def every_group():
    """Yields the arms that a group of the bandit may pull, and that group."""
    for first in product(range(3), repeat=GROUP_SIZE):
        group = group_of(*(ARM_REWARDS[arm] for arm in first))
        if not needs_extra_rollouts(group):
            yield first, group
            continue
        for extra in product(range(3), repeat=EXTRA_ROLLOUTS):
            yield first + extra, with_extra_rollouts(group, group_of(*(ARM_REWARDS[arm] for arm in extra)))


@pytest.mark.parametrize("policy", [(0.02, 0.9, 0.08), (0.3, 0.2, 0.5), (0.9, 0.06, 0.04)])
def test_on_a_bandit_the_expected_gradient_is_the_true_one_with_the_stated_weight_and_the_mean_is_unbiased(policy):
    scores = np.eye(3) - policy  # row a is the gradient of arm a's logprob, by the logits
    gradient = np.zeros(3)
    mean_reward = 0
    for arms, group in every_group():
        probability = math.prod(policy[arm] for arm in arms)
        gradient += probability * np.array(max_rl([group])[0]) @ scores[list(arms)]
        mean_reward += probability * group.first_round.mean

    p, q = policy[0], 1 - policy[0]
    size = GROUP_SIZE + EXTRA_ROLLOUTS
    first_round = GROUP_SIZE * (1 - q ** (GROUP_SIZE - 1))
    extra_round = q ** (GROUP_SIZE - 1) * (size * (1 - q**EXTRA_ROLLOUTS) - EXTRA_ROLLOUTS * p)
    assert gradient == pytest.approx((first_round + extra_round) * scores[0], rel=1e-4)
    assert mean_reward == pytest.approx(p)


async def test_by_default_a_run_extends_its_failed_groups_and_counts_them_without_bias(tiny, tmp_path):
    envs = [env("digits", always=0.2, never=0.2)]
    result = await orchestrate(tmp_path, tiny(), env=envs, rollouts_per_example=None, batch_size=64, max_staleness=0)
    assert result.status == 0, result.said

    rescued = 0
    for row in result.rows("metrics.jsonl"):
        rollouts = result.rows(f"rollouts/step_{row['step']}.jsonl")
        first_rounds = [each["reward"] for each in rollouts if not each["extra"]]
        assert (len(first_rounds), row["reward/mean"]) == (64, fmean(first_rounds))
        assert (row["rollouts/extra"], row["tokens/sampled"]) == (len(rollouts) - 64, 9 * len(rollouts))
        for number in range(16):
            group = [each for each in rollouts if each["group"] == number]
            rewards = [each["reward"] for each in group]
            assert len(group) == (4 if any(rewards[:4]) else 12)
            assert len({tuple(each["turns"][0]["sampled_ids"]) for each in group}) == len(group)  # no seed repeats
            if len(group) == 12 and any(rewards):
                rescued += 1
                assert max(each["advantage"] for each in group) == pytest.approx(12 / sum(rewards) - 1, rel=1e-4)
    assert rescued


@pytest.mark.parametrize(("extra_rollouts", "verdict"), [(0, "too_hard"), (12, "learnable")])
async def test_the_baseline_allows_for_extra_rollouts_where_successes_are_rare(tiny, tmp_path, extra_rollouts, verdict):
    requests = count(1)

    def reply(body):  # every 33rd is right: 3 in 32 groups of 4, and 15 in 32 groups of 16
        return [ord("9" if next(requests) % 33 == 0 else "0") - ord("!"), END]

    settings = {"env": [env("digits")], "extra_rollouts": extra_rollouts, "eval": None, "max_steps": 1}
    result = await orchestrate(tmp_path, tiny(), reply, **settings)
    assert f"verdict: {verdict}" in result.said
