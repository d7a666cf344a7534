"""These are the statistics behind an eval's figures: the confidence interval of its mean, and pass@k."""

import math
from statistics import fmean, variance

Z_95 = 1.96


def wilson_interval(means: list[float]) -> tuple[float, float]:
    """Returns Wilson's 95% interval for the mean of these values, which lie in [0, 1].

    Wilson's formula is for coin flips. It gets the sample size at which those would vary as much as these values do.
    """
    p = fmean(means)
    n: float = len(means)
    variance_of_mean = variance(means) / n if n > 1 else 0
    if variance_of_mean > 1e-12:
        n = max(n, p * (1 - p) / variance_of_mean)

    denominator = 1 + Z_95**2 / n
    centre = (p + Z_95**2 / (2 * n)) / denominator
    half_width = Z_95 * math.sqrt(max(p * (1 - p), 0) / n + Z_95**2 / (4 * n**2)) / denominator
    return max(centre - half_width, 0), min(centre + half_width, 1)


def pass_at_k(k: int, rollouts: int, misses: int) -> float:
    """Returns the chance that k of an example's rollouts, drawn without replacement, are not all misses."""
    k = min(k, rollouts)
    return 1 - math.comb(misses, k) / math.comb(rollouts, k)
