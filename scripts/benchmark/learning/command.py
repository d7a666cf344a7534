"""Runs what the results file lacks, and then reports on all that it has."""

import sys
from pathlib import Path

from benchmark.learning import arms, report
from benchmark.learning.results import DEFAULT_FILE, Results, base_arm
from benchmark.learning.tasks import TASKS

DEFAULT_PLOT = Path(__file__).parents[3] / "docs/images/learning.png"
BEST = "best fixed"  # it stands for the fixed rate that has done best on each task so far
ARM_NAMES = [*arms.ARMS, BEST, "TRL"]


def add_options(parser):
    group = parser.add_argument_group("learning")
    group.add_argument("--data-dir", metavar="DIR", help="a folder with snips/ and svamp/; without it, nothing is run")
    group.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), metavar="TASK", help=", ".join(TASKS))
    group.add_argument(
        "--arms", nargs="+", choices=ARM_NAMES, default=[*arms.FIXED_RATES, "defaults"], help="default: fixed, defaults"
    )
    group.add_argument("--seeds", nargs="+", type=int, default=[0], metavar="SEED")
    group.add_argument("--trl-seconds", type=int, default=600, metavar="N", help="TRL stops after these. Default: 600")
    group.add_argument("--results", default=DEFAULT_FILE, metavar="FILE", help="runs that it has are not run again")
    group.add_argument("--plot", default=DEFAULT_PLOT, metavar="FILE", help="default: the one in the docs")


def learning(options):
    results = Results(options.results)
    if options.data_dir:
        for seed in options.seeds:
            for task in options.tasks:
                for arm in options.arms:
                    _measure(results, task, arm, seed, options)
    if any(map(results.best_baseline, TASKS)):
        report.print_report(results)
        report.plot(results, options.plot)


def _measure(results, task, arm, seed, options):
    best = results.best_baseline(task)
    if arm in (BEST, "TRL") and not best:
        sys.exit(f'"{arm}" needs the best fixed rate on {task}. Run the fixed rates first.')
    if arm == BEST:
        arm = best
    if results.has(task, arm, seed):
        return

    if not results.has(task, base_arm(arm)):
        before = arms.measure_base(task, options.data_dir, arms.ARMS.get(arm, {}))
        results.add({"task": task, "arm": base_arm(arm), "seed": 0} | before)
    if arm == "TRL":
        measured = arms.measure_trl(task, options.data_dir, arms.FIXED_RATES[best], seed, options.trl_seconds)
    else:
        measured = arms.measure_tercet(task, options.data_dir, arms.ARMS[arm], seed)
    results.add({"task": task, "arm": arm, "seed": seed} | measured)
    print(f"{task}, {arm}, seed {seed}: {measured['plain']:.3f}", flush=True)
