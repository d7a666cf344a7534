"""Tests an advantage function on made-up groups."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from rl_core.algorithm.advantage import Estimator
from rl_core.errors import ExplainedError
from rl_core.messages import Group
from rl_core.plugins import bind, explain
from trainer.losses.check import RUNS
from trainer.losses.made_up import example_groups

# A run meets each of these sooner or later.
AWKWARD_REWARDS = {
    "it takes flat groups": [[0, 0, 0, 0], [1, 1, 1, 1]],
    "it takes groups of different sizes": [[1, 0], [0, 0, 1, 0]],
    "it takes negative rewards": [[-1, 1, -1, 1], [-2, -1, -3, -1]],
}


def check_advantage(name: str, function: Callable[..., Any], args: dict[str, Any]) -> dict[str, str]:
    """Returns what is wrong under each rule, or "" where it holds."""
    bound = bind("advantage", function, args, inputs=("groups",))

    def fault_on(groups: list[Group]) -> str:
        try:
            Estimator(name, bound).assign(groups)
        except ExplainedError as error:
            return str(error)
        except Exception as error:
            return f"It raised an error.\n{explain(error)}"
        return ""

    if fault := fault_on(example_groups()):
        return {RUNS: fault}
    faults = {RUNS: ""}
    for rule, rewards in AWKWARD_REWARDS.items():
        fault = fault_on(_groups_with(rewards))
        faults[rule] = fault and f"With the rewards {rewards}: {fault}"

    groups = _groups_with([[1, 0, 0, 0], [0, 1, 1, 1]], alike=True)
    faults["a higher reward gets no lower advantage"] = fault_on(groups) or _wrong_order(groups[0])
    return faults


def _groups_with(rewards: list[list[int]], alike: bool = False) -> list[Group]:
    """With `alike`, a group's rollouts differ in nothing but their rewards."""
    groups = example_groups()
    for group, of_group in zip(groups, rewards, strict=True):
        rollouts = [group.rollouts[0]] * len(of_group) if alike else group.rollouts
        group.rollouts = [
            replace(rollout, reward=float(reward), turns=[replace(turn) for turn in rollout.turns])
            for rollout, reward in zip(rollouts, of_group, strict=False)
        ]
    return groups


def _wrong_order(group: Group) -> str:
    better, worse, *_ = group.rollouts
    if better.advantage >= worse.advantage:
        return ""
    return f"Reward 1 gets the advantage {better.advantage:.3g}, and reward 0 gets {worse.advantage:.3g}."
