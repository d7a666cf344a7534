"""These are the built-in advantages. Each takes a batch's groups, and returns a list for each group."""

from statistics import fmean, stdev
from typing import Annotated

from pydantic import Field, NonNegativeFloat

from rl_core.messages import Group, Rollout

EPSILON = 1e-6


def mean(groups: list[Group]) -> list[list[float]]:
    """Returns reward - group mean."""
    return [_centred_rewards(group) for group in groups]


def grpo(groups: list[Group]) -> list[list[float]]:
    """Returns GRPO's advantage: (reward - group mean) / group standard deviation."""
    advantages = []
    for group in groups:
        centred = _centred_rewards(group)
        deviation = stdev(centred)
        advantages.append([value / (deviation + EPSILON) for value in centred])
    return advantages


def max_rl(groups: list[Group]) -> list[list[float]]:
    """Returns MaxRL's advantage: (reward - group mean) / group mean. The rarer a success, the more it counts."""
    advantages = []
    for group in groups:
        # The formula needs rewards of 0 or more, so a group with a negative one is shifted up.
        shifted_mean = group.mean - min(0, *group.rewards)
        advantages.append([value / (shifted_mean + EPSILON) for value in _centred_rewards(group)])
    return advantages


def leave_one_out(groups: list[Group]) -> list[list[float]]:
    """Returns RLOO's advantage: reward - mean of the group's other rewards."""
    advantages = []
    for group in groups:
        size = len(group.rollouts)
        # That is (reward - group mean) * size / (size - 1).
        advantages.append([value * size / (size - 1) for value in _centred_rewards(group)])
    return advantages


def batch_std(groups: list[Group]) -> list[list[float]]:
    """Returns (reward - group mean) / standard deviation of all the batch's rewards."""
    deviation = stdev(reward for group in groups for reward in group.rewards)
    advantages = []
    for group in groups:
        advantages.append([value / (deviation + EPSILON) for value in _centred_rewards(group)])
    return advantages


def length_penalty(groups: list[Group], weight: NonNegativeFloat = 0.1) -> list[list[float]]:
    """Returns reward - group mean, after each reward has lost weight * length / the group's longest length."""
    advantages = []
    for group in groups:
        lengths = [rollout.sampled_tokens for rollout in group.rollouts]
        excess_lengths = [(length - fmean(lengths)) / max(lengths) for length in lengths]
        pairs = zip(_centred_rewards(group), excess_lengths, strict=True)
        advantages.append([value - weight * excess for value, excess in pairs])
    return advantages


def discounted(groups: list[Group], gamma: Annotated[float, Field(ge=0, le=1)] = 0.95) -> list[list[list[float]]]:
    """Gives each turn its own advantage: (return - mean return) / standard deviation, over all the group's turns.

    A turn's return is its reward, plus gamma times the return of the next turn.
    """
    advantages = []
    for group in groups:
        returns = [_returns(rollout, gamma) for rollout in group.rollouts]
        all_returns = [value for by_turn in returns for value in by_turn]
        mean_return = fmean(all_returns)
        # If every rollout has the same returns, they differ only by the turn's place, which teaches nothing.
        is_flat = all(by_turn == returns[0] for by_turn in returns)
        scale = 0 if is_flat else 1 / (stdev(all_returns) + EPSILON)
        advantages.append([[scale * (value - mean_return) for value in by_turn] for by_turn in returns])
    return advantages


def none(groups: list[Group]) -> list[list[float]]:
    """Returns 0, for a loss that learns from something other than the reward."""
    return [[0.0] * len(group.rollouts) for group in groups]


def _returns(rollout: Rollout, gamma: float) -> list[float]:
    """The last turn gets all of the rollout's reward that the earlier turns have not had."""
    earlier_rewards = [turn.reward or 0.0 for turn in rollout.turns[:-1]]
    returns = [rollout.reward - sum(earlier_rewards)]
    for reward in reversed(earlier_rewards):
        returns.insert(0, reward + gamma * returns[0])
    return returns


def _centred_rewards(group: Group) -> list[float]:
    """Returns reward - group mean. It is exactly 0 in a flat group, where rounding could leave a trace."""
    if group.flat:
        return [0.0] * len(group.rollouts)
    group_mean = fmean(group.rewards)
    return [reward - group_mean for reward in group.rewards]
