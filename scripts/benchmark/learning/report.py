"""Prints the results as a table for each task, and draws their curves."""

from statistics import geometric_mean

import matplotlib.pyplot as plt

from benchmark.learning.results import base_arm
from benchmark.learning.tasks import TASKS

AXES = {"tokens": "sampled tokens", "seconds": "seconds since the command"}


def print_report(results):
    token_shares = {}
    for task in _measured_tasks(results):
        best = results.best_baseline(task)
        print(f"\n### {task}: {results.base_reward(task, best):.2f} before training, and the best baseline is {best}\n")
        print(
            "| Arm | Final reward by seed | Share of the best baseline's gain | Of its tokens | Seconds | Collapsed |"
        )
        print("|---|---|---|---|---|---|")
        for arm in results.arms(task):
            print(_table_row(results, task, arm, best))
        if results.runs(task, "defaults") and _gain(results, task, best) > 0:
            token_shares[task] = _token_share(results, task, "defaults", best)

    print("\nTokens and seconds are those until the best baseline's final reward is reached.")
    if token_shares and all(token_shares.values()):
        mean = geometric_mean(token_shares.values())
        print(f"The defaults take {mean:.2f} of its tokens, as a geometric mean over {', '.join(token_shares)}.")


def plot(results, file):
    tasks = _measured_tasks(results)
    arms = list(dict.fromkeys(arm for task in tasks for arm in results.arms(task)))
    figure, panels = plt.subplots(
        len(AXES), len(tasks), figsize=(4 * len(tasks), 6.5), squeeze=False, layout="constrained"
    )
    lines = {}
    for row, (axis, axis_label) in zip(panels, AXES.items(), strict=True):
        for panel, task in zip(row, tasks, strict=True):
            for arm in results.arms(task):
                style = {"color": f"C{arms.index(arm)}", "linewidth": 2.5 if arm == "defaults" else 1, "marker": "."}
                (lines[arm],) = panel.plot(*results.mean_curve(task, arm, axis), **style)
            panel.set(title=task, xlabel=axis_label, ylabel="held-out reward")
            panel.locator_params(axis="x", nbins=5)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=5)
    figure.savefig(file, dpi=80)


def _measured_tasks(results):
    return [task for task in TASKS if results.best_baseline(task)]


def _target(results, task, best):
    """Returns the end of the best baseline's own curve, so that the two curves are scored in the same way."""
    tokens, rewards = results.mean_curve(task, best, "tokens")
    return tokens[-1], rewards[-1]


def _token_share(results, task, arm, best):
    all_tokens, reward = _target(results, task, best)
    tokens = results.cost_to_reach(task, arm, reward, "tokens")
    return None if tokens is None else tokens / all_tokens


def _gain(results, task, arm):
    return results.final_reward(task, arm) - results.base_reward(task, arm)


def _table_row(results, task, arm, best):
    runs = results.runs(task, arm)
    cells = [
        arm,
        ", ".join(f"{run['plain']:.3f}" for run in runs),
        *_against_baseline(results, task, arm, best),
        f"{sum(map(results.has_collapsed, runs))} of {len(runs)}",
    ]
    return f"| {' | '.join(cells)} |"


def _against_baseline(results, task, arm, best):
    """Returns the cells of the gain, the tokens and the seconds. They are empty if there is nothing to compare with."""
    if _gain(results, task, best) <= 0 or base_arm(arm) != base_arm(best):
        return ["", "", ""]
    token_share = _token_share(results, task, arm, best)
    return [
        f"{_gain(results, task, arm) / _gain(results, task, best):.0%}",
        "not reached" if token_share is None else f"{token_share:.2f}",
        _seconds_to_reach(results, task, arm, _target(results, task, best)[1]),
    ]


def _seconds_to_reach(results, task, arm, reward):
    if not results.runs_for_axis(task, arm, "seconds"):
        return ""
    seconds = results.cost_to_reach(task, arm, reward, "seconds")
    all_seconds = results.mean_curve(task, arm, "seconds")[0][-1]
    return f"over {all_seconds:.0f}" if seconds is None else f"{seconds:.0f}"
