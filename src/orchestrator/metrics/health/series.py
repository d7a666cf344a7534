"""A series holds one figure for each step, and averages it over windows that are counted in groups."""

import math
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple


class Average(NamedTuple):
    """Describes a figure over some groups. Those are the independent observations, and their rollouts are not."""

    groups: float
    mean: float
    variance: float  # among the groups


class Series:
    """Holds an average for each step. A window takes whole steps, as few as have the groups that it asks for."""

    def __init__(self) -> None:
        self.steps: list[Average] = []

    def first(self, groups: float) -> Average:
        return pooled(_steps_with(groups, self.steps))

    def latest(self, groups: float) -> Average:
        return pooled(_steps_with(groups, reversed(self.steps)))

    def before_latest(self, latest_groups: float, groups: float) -> Average:
        """Returns the window that ends where `latest(latest_groups)` begins."""
        skipped = len(_steps_with(latest_groups, reversed(self.steps)))
        return pooled(_steps_with(groups, islice(reversed(self.steps), skipped, None)))


def pooled(averages: list[Average]) -> Average:
    """Returns the average over all their groups."""
    groups = sum(average.groups for average in averages)
    if not groups:
        return Average(0, 0.0, 0.0)
    mean = sum(average.groups * average.mean for average in averages) / groups
    squares = sum(average.groups * (average.variance + (average.mean - mean) ** 2) for average in averages)
    return Average(groups, mean, squares / groups)


def standard_error(one: Average, other: Average) -> float:
    """Returns the standard error of the difference of two means, if chance alone has dealt the groups to them."""
    if not (one.groups and other.groups):
        return math.inf
    return math.sqrt(pooled([one, other]).variance * (1 / one.groups + 1 / other.groups))


def _steps_with(groups: float, steps: Iterable[Average]) -> list[Average]:
    taken = []
    count = 0.0
    for step in steps:
        if count >= groups:
            break
        taken.append(step)
        count += step.groups
    return taken
