"""Sets the arms side by side: as data, as a table and as a plot."""

from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any, TypedDict

from rl.compare.fairness import check_comparable
from rl.compare.runs import Arms, all_runs_of
from rl.printing import format_table
from rl.statistics import Scores, difference
from rl_core.errors import InputError


class ArmResult(TypedDict):
    """One arm's last eval on one environment, as --json prints it."""

    arm: str
    reward: float  # the mean over the seeds
    seeds: dict[int, float]  # the reward by seed
    difference: dict[str, Any] | None  # a statistics.Difference from the baseline, if they can be paired
    steps: dict[int, int]  # the step of the eval, by seed
    runs: list[str]


Comparison = dict[str, list[ArmResult]]  # by environment


def summarise(arms: Arms) -> Comparison:
    """Returns each arm's result, for each environment that all the runs evaluated."""
    runs = all_runs_of(arms)
    envs = set.intersection(*(set(run.evals) for run in runs))
    if not envs:
        raise InputError("these runs have no evaluated environment in common.")
    comparison = {}
    for env in sorted(envs):
        check_comparable(runs, env)
        comparison[env] = _results_on(env, arms)
    return comparison


def _results_on(env: str, arms: Arms) -> list[ArmResult]:
    results = []
    baseline: Scores | None = None
    for name, runs in arms.items():
        scores = {seed: run.last_scores(env) for seed, run in runs.items()}
        if baseline is None:
            baseline = scores
            gap = None
        else:
            gap = difference(scores, baseline)
        reward_by_seed = {seed: fmean(by_example.values()) for seed, by_example in scores.items()}
        results.append(
            ArmResult(
                arm=name,
                reward=fmean(reward_by_seed.values()),
                seeds=reward_by_seed,
                difference=asdict(gap) if gap else None,
                steps={seed: run.last_eval(env).step for seed, run in runs.items()},
                runs=[str(run.folder.path) for run in runs.values()],
            )
        )
    return results


def format_comparison(comparison: Comparison) -> str:
    paragraphs = []
    for env, results in comparison.items():
        header = ["arm", "reward", "by seed", "minus the first (95%)", "verdict"]
        rows = [_cells(result, is_baseline=result is results[0]) for result in results]
        paragraphs.append(f'Eval reward on "{env}", at {_describe_steps(results)}')
        paragraphs.append(format_table([header, *rows]))

    gaps = [result["difference"] for results in comparison.values() for result in results]
    if any(gap and gap["seeds"] == 1 for gap in gaps):
        paragraphs.append("With one seed, an interval leaves out how much training itself varies. Use three or more.")
    return "\n\n".join(paragraphs)


def _cells(result: ArmResult, is_baseline: bool) -> list[str]:
    by_seed = " ".join(f"{reward:.3f}" for reward in result["seeds"].values())
    cells = [result["arm"], f"{result['reward']:.3f}", by_seed]
    if is_baseline:
        return [*cells, "", "baseline"]
    gap = result["difference"]
    if not gap:
        return [*cells, "", "no seed and examples in common with the first"]
    low, high = gap["interval"]
    return [*cells, f"{gap['mean']:+.3f} ({low:+.3f} to {high:+.3f})", gap["verdict"]]


def _describe_steps(results: list[ArmResult]) -> str:
    steps = [step for result in results for step in result["steps"].values()]
    if min(steps) == max(steps):
        return f"step {steps[0]}"
    return f"last steps that differ, from {min(steps)} to {max(steps)}"


def plot_comparison(arms: Arms, comparison: Comparison, file: Path) -> None:
    """Draws a row for each environment: the eval curves on the left, and the differences on the right."""
    from matplotlib import rc_context  # late: matplotlib is slow to import
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False}):  # an arm's name may hold a $
        figure = Figure(figsize=(10, 3.4 * len(comparison)), layout="constrained")
        grid = figure.subplots(len(comparison), 2, squeeze=False)
        for (left, right), (env, results) in zip(grid, comparison.items(), strict=True):
            _plot_curves(left, arms, env)
            _plot_differences(right, results)
        figure.savefig(file, dpi=130)


def _plot_curves(axes: Any, arms: Arms, env: str) -> None:
    for number, (name, runs) in enumerate(arms.items()):
        label: str | None = name
        for run in runs.values():
            curve = run.curve(env)
            axes.plot(list(curve), list(curve.values()), ".-", color=f"C{number}", alpha=0.7, label=label)
            label = None  # the legend names an arm once
    axes.set(title=f"{env}: a line for each seed", xlabel="step", ylabel="eval reward")
    axes.legend(frameon=False, fontsize="small")


def _plot_differences(axes: Any, results: list[ArmResult]) -> None:
    for number, result in enumerate(results):
        gap = result["difference"] or {"mean": 0, "interval": (0, 0)}
        _, high = gap["interval"]
        axes.errorbar(gap["mean"], -number, xerr=high - gap["mean"], fmt="o", color=f"C{number}")
    axes.axvline(0, color="grey", linewidth=0.5)
    axes.set(title="minus the first arm, with 95% intervals", yticks=[], xlabel="reward at the last step")
