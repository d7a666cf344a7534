"""Judges whole learning curves: the mean reward over the same sampled tokens, and a fall from a peak.

Curves are laid over sampled tokens and not over steps, since the steps of two arms may differ in size.
"""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from rl.statistics import Difference, Scores, difference, is_clearly_above


@dataclass
class Point:
    """One eval of a run."""

    step: int
    tokens: int  # sampled for training, up to this step
    scores: dict[str, float]  # by example
    interval: tuple[float, float] | None = None  # 95%, of the reward

    @cached_property
    def reward(self) -> float:
        return fmean(self.scores.values())


Curve = list[Point]  # in the order of the steps, and never empty
Curves = dict[int, Curve]  # an arm's, by seed


def first_scores(curves: Curves) -> Scores:
    return {seed: curve[0].scores for seed, curve in curves.items()}


def last_scores(curves: Curves) -> Scores:
    return {seed: curve[-1].scores for seed, curve in curves.items()}


def mean_reward(scores: Scores) -> float:
    return fmean(fmean(by_example.values()) for by_example in scores.values())


@dataclass
class CurveMeans:
    """The mean reward of an arm and of the baseline, over the range of sampled tokens in which both have evals."""

    tokens: tuple[int, int]  # from the earliest start of any seed's range to the latest end
    reward: float
    baseline_reward: float
    difference: Difference


def compare_curves(curves: Curves, baseline: Curves) -> CurveMeans | None:
    """Compares the curves seed by seed. Returns None if they cannot be paired, or if a seed's two do not overlap."""
    means: Scores = {}
    baseline_means: Scores = {}
    all_positions = []
    for seed in sorted(curves.keys() & baseline.keys()):
        positions = _shared_positions(curves[seed], baseline[seed])
        if not positions:  # to leave the seed out would hide a run that stopped early
            return None
        means[seed] = _mean_scores(curves[seed], positions)
        baseline_means[seed] = _mean_scores(baseline[seed], positions)
        all_positions += positions

    gap = difference(means, baseline_means)
    if gap is None:
        return None
    tokens = round(min(all_positions)), round(max(all_positions))
    return CurveMeans(tokens, mean_reward(means), mean_reward(baseline_means), gap)


def _shared_positions(one: Curve, other: Curve) -> list[float]:
    """Returns evenly spaced counts of tokens at which to read both curves, about as far apart as the rarer evals.

    A straight line between two evals runs below a curve that flattens, and most of all the line from step 0.
    So reading more finely, or before both have an eval of a trained model, would favour the arm with more evals.
    """
    trained = [[point.tokens for point in curve if point.tokens] for curve in (one, other)]
    if not all(trained):
        return []
    start = max(tokens[0] for tokens in trained)
    end = min(tokens[-1] for tokens in trained)
    if start > end:
        return []
    spacing = max(tokens[-1] / len(tokens) for tokens in trained)
    gaps = round((end - start) / spacing)
    if gaps == 0:
        return [start]
    return [start + (end - start) * number / gaps for number in range(gaps + 1)]


def _mean_scores(curve: Curve, positions: list[float]) -> dict[str, float]:
    """Returns each example's mean score at these counts of tokens."""
    readings = [_scores_at(curve, tokens) for tokens in positions]
    examples = set.intersection(*map(set, readings))
    return {example: fmean(scores[example] for scores in readings) for example in examples}


def _scores_at(curve: Curve, tokens: float) -> dict[str, float]:
    """Returns each example's score on a straight line between the evals on either side."""
    index = bisect_left(curve, tokens, key=lambda point: point.tokens)
    after = curve[index]
    if after.tokens == tokens:
        return after.scores
    before = curve[index - 1]
    share = (tokens - before.tokens) / (after.tokens - before.tokens)
    return {
        example: (1 - share) * before.scores[example] + share * after.scores[example]
        for example in before.scores.keys() & after.scores.keys()
    }


@dataclass
class Fall:
    """A run's best eval, which beats its last one beyond noise."""

    step: int
    peak: float
    end: float
    rose_first: bool  # whether the peak also beats the first eval


def find_falls(curves: Curves) -> dict[int, Fall]:
    """Returns the falls by seed. Each run is judged alone, since a mean over seeds would hide one collapse."""
    tries = sum(len(curve) - 1 for curve in curves.values())  # some eval is the best by luck
    falls = {}
    for seed, curve in curves.items():
        first, last = curve[0], curve[-1]
        best = max(curve, key=lambda point: point.reward)
        if best is not last and is_clearly_above({seed: best.scores}, {seed: last.scores}, tries):
            rose_first = is_clearly_above({seed: best.scores}, {seed: first.scores}, tries)
            falls[seed] = Fall(best.step, best.reward, last.reward, rose_first)
    return falls
