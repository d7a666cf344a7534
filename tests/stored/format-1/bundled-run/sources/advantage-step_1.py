"""Advantages: plain functions from a batch's groups to one number a rollout."""

from statistics import fmean, stdev

from pydantic import NonNegativeFloat

from rl_core.messages import Group

EPSILON = 1e-6


def mean(groups: list[Group]) -> list[list[float]]:
    """The reward minus its group's mean."""
    return [[0.0 if group.flat else reward - fmean(group.rewards) for reward in group.rewards] for group in groups]


def grpo(groups: list[Group]) -> list[list[float]]:
    """That, over the group's standard deviation."""
    return [_over(stdev(row), row) for row in mean(groups)]


def leave_one_out(groups: list[Group]) -> list[list[float]]:
    """The reward minus the mean of the group's other rewards."""
    return [[value * len(row) / (len(row) - 1) for value in row] for row in mean(groups)]


def batch_std(groups: list[Group]) -> list[list[float]]:
    """The reward minus its group's mean, over the standard deviation of all the batch's rewards."""
    deviation = stdev(reward for group in groups for reward in group.rewards)
    return [_over(deviation, row) for row in mean(groups)]


def length_penalty(groups: list[Group], weight: NonNegativeFloat = 0.1) -> list[list[float]]:
    """`mean`, after each reward has lost `weight` times its length over the longest of its group."""
    advantages = []
    for group, row in zip(groups, mean(groups), strict=True):
        lengths = [rollout.sampled_tokens for rollout in group.rollouts]
        excess = [(length - fmean(lengths)) / max(lengths) for length in lengths]
        advantages.append([value - weight * each for value, each in zip(row, excess, strict=True)])
    return advantages


def _over(deviation: float, row: list[float]) -> list[float]:
    return [value / (deviation + EPSILON) for value in row]
