"""Puts confidence intervals on differences of eval reward.

The differences are paired, since two runs with one seed see the same examples, in training and in evals.
"""

from collections import defaultdict
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev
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
    gaps_by_seed, gaps_by_example = _paired_gaps(scores, baseline)
    if len(gaps_by_example) < 2:
        return None

    seed_means = [fmean(gaps) for gaps in gaps_by_seed]
    example_means = [fmean(gaps) for gaps in gaps_by_example]
    mean = fmean(seed_means)
    floor = _padded_margin(example_means, _spread(scores, baseline))  # seeds may agree by luck
    margin = max(_margin(seed_means), floor)
    verdict: Verdict
    if abs(mean) <= margin + 1e-12:
        verdict = "within noise"
    elif mean > 0:
        verdict = "better"
    else:
        verdict = "worse"
    return Difference(mean, (mean - margin, mean + margin), len(seed_means), verdict)


def is_clearly_above(scores: Scores, baseline: Scores, tries: int = 1) -> bool:
    """Tells whether these very models beat the baseline's by more than the choice of examples explains.

    It says nothing about other seeds. If the pair was picked from several, `tries` is their number, and the interval
    widens by Bonferroni's correction.
    """
    _, gaps_by_example = _paired_gaps(scores, baseline)
    if len(gaps_by_example) < 2:
        return False
    example_means = [fmean(gaps) for gaps in gaps_by_example]
    return fmean(example_means) > bonferroni_factor(tries) * _padded_margin(example_means, _spread(scores, baseline))


def bonferroni_factor(tries: int) -> float:
    """Returns by how much a 95% margin widens for the best of so many tries."""
    tail = 0.025  # the chance that lies beyond one end of the interval
    return NormalDist().inv_cdf(tail / tries) / NormalDist().inv_cdf(tail)


def paired_interval(gaps: list[float], largest_gap: float) -> tuple[float, float]:
    """Returns the 95% interval of the mean of paired differences, which all lie within `largest_gap` of zero.

    It adds the largest gain and the largest loss as two more pairs, as Bonett and Price (2012) do for proportions.
    Without them, a few examples that all stay as they were would give an interval of no width.
    """
    mean = sum(gaps) / (len(gaps) + 2)  # the two added pairs cancel
    margin = _padded_margin(gaps, largest_gap)
    return max(mean - margin, -largest_gap), min(mean + margin, largest_gap)


def _paired_gaps(scores: Scores, baseline: Scores) -> tuple[list[list[float]], list[list[float]]]:
    """Returns the differences of the scores that both have: grouped by seed, and grouped by example."""
    gaps_by_seed = defaultdict(list)
    gaps_by_example = defaultdict(list)  # an example that several seeds share is one observation
    for seed, by_example in scores.items():
        for example in by_example.keys() & baseline.get(seed, {}).keys():
            gap = by_example[example] - baseline[seed][example]
            gaps_by_seed[seed].append(gap)
            gaps_by_example[example].append(gap)
    return list(gaps_by_seed.values()), list(gaps_by_example.values())


def _spread(scores: Scores, baseline: Scores) -> float:
    """Returns the highest score minus the lowest. If all are equal, it takes rewards to lie between 0 and 1."""
    values = [score for by_example in [*scores.values(), *baseline.values()] for score in by_example.values()]
    spread = max(values) - min(values)
    return spread if spread > 1e-12 else 1.0


def _padded_margin(gaps: list[float], largest_gap: float) -> float:
    """Returns the margin with the largest gain and the largest loss as two more pairs, so that it is never 0."""
    return _margin([*gaps, largest_gap, -largest_gap])


def _margin(values: list[float]) -> float:
    """Returns half the width of the 95% interval of the values' mean."""
    if len(values) == 1:
        return 0.0
    return _student_t(len(values) - 1) * stdev(values) / len(values) ** 0.5


def _student_t(degrees_of_freedom: int) -> float:
    if degrees_of_freedom <= len(STUDENT_T):
        return STUDENT_T[degrees_of_freedom - 1]
    return 1.96 + 2.37 / degrees_of_freedom + 3 / degrees_of_freedom**2  # a series about the normal quantile
