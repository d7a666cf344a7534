"""Puts confidence intervals on differences of eval reward.

The differences are paired, since two runs with one seed see the same examples, in training and in evals.
"""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

Scores = dict[int, dict[str, float]]  # by seed, then by example
Verdict = Literal["better", "worse", "within noise"]
# The 97.5% quantile of Student's t, for 1 to 10 degrees of freedom.
STUDENT_T = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228]


@dataclass
class Difference:
    mean: float
    interval: tuple[float, float]  # 95%
    seeds: int
    verdict: Verdict


def difference(scores: Scores, baseline: Scores) -> Difference | None:
    """Returns how far the scores lie above the baseline, or None if the two share fewer than two examples."""
    gaps_by_seed = defaultdict(list)
    gaps_by_example = defaultdict(list)  # an example that several seeds share is one observation
    for seed, by_example in scores.items():
        for example in by_example.keys() & baseline.get(seed, {}).keys():
            gap = by_example[example] - baseline[seed][example]
            gaps_by_seed[seed].append(gap)
            gaps_by_example[example].append(gap)
    if len(gaps_by_example) < 2:
        return None

    seed_means = [fmean(gaps) for gaps in gaps_by_seed.values()]
    example_means = [fmean(gaps) for gaps in gaps_by_example.values()]
    mean = fmean(seed_means)
    margin = max(_margin(seed_means), _margin(example_means))  # seeds may agree by luck, so the examples set a floor
    verdict: Verdict
    if abs(mean) <= margin + 1e-12:
        verdict = "within noise"
    elif mean > 0:
        verdict = "better"
    else:
        verdict = "worse"
    return Difference(mean, (mean - margin, mean + margin), len(seed_means), verdict)


def paired_interval(gaps: list[float], largest_gap: float) -> tuple[float, float]:
    """Returns the 95% interval of the mean of paired differences, which all lie within `largest_gap` of zero.

    It adds the largest gain and the largest loss as two more pairs, as Bonett and Price (2012) do for proportions.
    Without them, a few examples that all stay as they were would give an interval of no width.
    """
    padded = [*gaps, largest_gap, -largest_gap]
    mean = fmean(padded)
    margin = _margin(padded)
    return max(mean - margin, -largest_gap), min(mean + margin, largest_gap)


def _margin(values: list[float]) -> float:
    """Returns half the width of the 95% interval of the values' mean."""
    if len(values) == 1:
        return 0.0
    return _student_t(len(values) - 1) * stdev(values) / len(values) ** 0.5


def _student_t(degrees_of_freedom: int) -> float:
    if degrees_of_freedom <= len(STUDENT_T):
        return STUDENT_T[degrees_of_freedom - 1]
    return 1.96 + 2.37 / degrees_of_freedom + 3 / degrees_of_freedom**2  # a series about the normal quantile
