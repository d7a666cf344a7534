"""Paired differences of eval reward. Two runs with one seed see the same examples, in training and in evals."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

Scores = dict[int, dict[str, float]]  # by seed, then by example
STUDENT = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228]  # 97.5%, by degrees of freedom


@dataclass
class Difference:
    mean: float
    interval: tuple[float, float]  # 95%
    seeds: int
    verdict: Literal["better", "worse", "within noise"]


def difference(scores: Scores, baseline: Scores) -> Difference | None:
    """None if they share too few examples. Seeds may agree by luck, so the examples' noise is a floor."""
    by_seed, by_example = defaultdict(list), defaultdict(list)  # an example that seeds share is one observation
    for seed, own in scores.items():
        for example in own.keys() & baseline.get(seed, {}).keys():
            by_seed[seed].append(gap := own[example] - baseline[seed][example])
            by_example[example].append(gap)
    if len(by_example) < 2:
        return None
    means = [fmean(gaps) for gaps in by_seed.values()]
    mean, margin = fmean(means), max(_margin(means), _margin([fmean(gaps) for gaps in by_example.values()]))
    if abs(mean) <= margin + 1e-12:
        return Difference(mean, (mean - margin, mean + margin), len(means), "within noise")
    return Difference(mean, (mean - margin, mean + margin), len(means), "better" if mean > 0 else "worse")


def paired_interval(gaps: list[float], largest_gap: float) -> tuple[float, float]:
    """The 95% interval of the mean of paired differences, each of which lies within plus and minus `largest_gap`.

    It adds the largest gain and the largest loss as two more pairs, as Bonett and Price (2012) do for proportions.
    Without them, a few examples that all stay as they were would give an interval of no width.
    """
    padded = [*gaps, largest_gap, -largest_gap]
    mean, margin = fmean(padded), _margin(padded)
    return max(mean - margin, -largest_gap), min(mean + margin, largest_gap)


def _margin(values: list[float]) -> float:
    if not (freedom := len(values) - 1):
        return 0.0
    factor = STUDENT[freedom - 1] if freedom <= len(STUDENT) else 1.96 + 2.37 / freedom + 3 / freedom**2
    return factor * stdev(values) / len(values) ** 0.5
