"""Draws a comparison: the learning curves over sampled tokens, and each arm's differences from the first."""

from pathlib import Path
from typing import Any

from rl.compare.report import ArmResult, Comparison
from rl.statistics import Difference


def plot_comparison(comparison: Comparison, file: Path) -> None:
    """Draws a row for each environment: the eval curves on the left, and the differences on the right."""
    from matplotlib import rc_context  # late: matplotlib is slow to import
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False}):  # an arm's name may hold a $
        figure = Figure(figsize=(10, 3.4 * len(comparison)), layout="constrained")
        grid = figure.subplots(len(comparison), 2, squeeze=False)
        for (left, right), (env, results) in zip(grid, comparison.items(), strict=True):
            _plot_curves(left, results, env)
            _plot_differences(right, results)
        figure.savefig(file, dpi=130)


def _plot_curves(axes: Any, results: list[ArmResult], env: str) -> None:
    for number, result in enumerate(results):
        label: str | None = result.arm
        for curve in result.curves.values():
            tokens = [point.tokens for point in curve]
            rewards = [point.reward for point in curve]
            axes.plot(tokens, rewards, ".-", color=f"C{number}", alpha=0.7, label=label)
            label = None  # the legend names an arm once
    if reach := results[0].reach:
        axes.axhline(reach.target.reward, color="grey", linestyle=":", label="the reward to reach")
    axes.set(title=f"{env}: a line for each seed", xlabel="sampled tokens", ylabel="eval reward")
    axes.locator_params(axis="x", nbins=5)
    axes.legend(frameon=False, fontsize="small")


def _plot_differences(axes: Any, results: list[ArmResult]) -> None:
    for number, result in enumerate(results):
        if result.difference:
            _plot_interval(axes, result.difference, -number + 0.12, "o", f"C{number}")
        if result.whole_curve:
            _plot_interval(axes, result.whole_curve.difference, -number - 0.12, "s", f"C{number}")
    axes.axvline(0, color="grey", linewidth=0.5)
    axes.set(title="minus the first arm, with 95% intervals", yticks=[], ylim=(0.5 - len(results), -0.5))
    axes.set(xlabel="reward at the last step (circle), over the curve (square)")


def _plot_interval(axes: Any, gap: Difference, height: float, marker: str, color: str) -> None:
    _, high = gap.interval
    axes.errorbar(gap.mean, height, xerr=high - gap.mean, fmt=marker, color=color)
