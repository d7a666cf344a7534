"""Chooses a reward to reach, and counts the sampled tokens that each arm takes to reach it."""

import math
from dataclasses import dataclass
from statistics import median

from rl.compare.curves import Curve, Curves, Point, first_scores, last_scores, mean_reward
from rl.statistics import is_clearly_above

# A curve flattens toward its end, so noise alone would decide when it reaches the whole of its gain.
SHARE_OF_GAIN = 0.8
ROUNDING = 1e-9  # a mean of 0.7 must reach a target of 0.7


@dataclass
class Target:
    reward: float
    arm: str | None = None  # whose gain it comes from. None if the user stated it


@dataclass
class Crossing:
    """When one run reaches the target, in sampled tokens. None means not within the run."""

    tokens: int | None
    earliest: int  # until here, every eval's interval lies below the target
    latest: int | None  # here, an eval's whole interval has reached it


@dataclass
class Reach:
    """When an arm reaches the target."""

    target: Target
    tokens: int | None  # the median over the seeds, which is None unless more than half of them reach the target
    reached: int  # the number of seeds that do
    earliest: int  # of any seed
    latest: int | None
    seeds: dict[int, Crossing]


def choose_target(arms: dict[str, Curves]) -> Target | None:
    """Returns most of the gain of the first arm that gains beyond noise, or None if no arm does."""
    for name, curves in arms.items():
        before, after = first_scores(curves), last_scores(curves)
        if is_clearly_above(after, before):
            start, end = mean_reward(before), mean_reward(after)
            return Target(start + SHARE_OF_GAIN * (end - start), name)
    return None


def tokens_to_reach(curves: Curves, target: Target) -> Reach:
    """Returns an arm's tokens to the target. A seed that never reaches it counts as slower than all that do."""
    crossings = {seed: find_crossing(curve, target.reward) for seed, curve in curves.items()}
    tokens = [_or_infinity(crossing.tokens) for crossing in crossings.values()]
    latest = max(_or_infinity(crossing.latest) for crossing in crossings.values())
    return Reach(
        target=target,
        tokens=_or_none(median(tokens)),
        reached=sum(map(math.isfinite, tokens)),
        earliest=min(crossing.earliest for crossing in crossings.values()),
        latest=_or_none(latest),
        seeds=crossings,
    )


def find_crossing(curve: Curve, reward: float) -> Crossing:
    """Returns when a run first reaches the reward, and how early or late that may have been."""
    reward -= ROUNDING
    earliest = 0
    for point in curve:
        _, high = _interval(point)
        if high >= reward:
            break
        earliest = point.tokens
    latest = next((point.tokens for point in curve if _is_surely_at(point, reward)), None)
    return Crossing(_first_crossing(curve, reward), earliest, latest)


def _first_crossing(curve: Curve, reward: float) -> int | None:
    """Interpolates between evals. One that is above the reward only within noise is luck, if the next is below."""
    for index, point in enumerate(curve):
        falls_back = index + 1 < len(curve) and curve[index + 1].reward < reward
        if point.reward < reward or (falls_back and not _is_surely_at(point, reward)):
            continue
        if index == 0:
            return point.tokens
        before = curve[index - 1]
        share = (reward - before.reward) / (point.reward - before.reward)
        return round(before.tokens + share * (point.tokens - before.tokens))
    return None


def _is_surely_at(point: Point, reward: float) -> bool:
    low, _ = _interval(point)
    return low >= reward


def _interval(point: Point) -> tuple[float, float]:
    """An eval that has recorded no interval rules nothing out."""
    return point.interval or (-math.inf, math.inf)


def _or_infinity(tokens: int | None) -> float:
    return math.inf if tokens is None else tokens


def _or_none(tokens: float) -> int | None:
    return round(tokens) if math.isfinite(tokens) else None
