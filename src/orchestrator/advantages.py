"""Advantages: functions from a batch's groups to one number a rollout."""

from statistics import fmean, stdev

from rl_core.messages import Group


def grpo(groups: list[Group]) -> list[list[float]]:
    """(reward - the group's mean) / the group's standard deviation."""
    advantages = []
    for group in groups:
        rewards = [rollout.reward for rollout in group.rollouts]
        if group.flat:
            advantages.append([0.0] * len(rewards))
        else:
            mean, deviation = fmean(rewards), stdev(rewards)
            advantages.append([(reward - mean) / (deviation + 1e-6) for reward in rewards])
    return advantages


def assign(groups: list[Group]) -> None:
    for group, values in zip(groups, grpo(groups), strict=True):
        for rollout, advantage in zip(group.rollouts, values, strict=True):
            rollout.advantage = advantage
