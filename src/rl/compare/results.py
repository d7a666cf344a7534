"""Reads finished runs, and sets arms side by side: as data, as a table and as a plot."""

import hashlib
import json
import tomllib
from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from rl.statistics import difference
from rl_core.config.keys import flatten
from rl_core.errors import InputError
from rl_core.run import fingerprints, history
from rl_core.run.folder import RunFolder
from rl_core.run.history import EvalRecord

RESCORE = "Score the runs in one way: rl eval ENV -m RUN -m RUN"


@dataclass
class FinishedRun:
    folder: RunFolder
    settings: dict[str, Any]  # by dotted key
    evals: dict[str, dict[int, EvalRecord]]  # by environment and step

    @classmethod
    def read(cls, path: Path) -> Self:
        if not (folder := RunFolder(path)).final.exists():
            raise InputError(f"{path} is not a finished run: it has no final/.")
        evals: dict[str, dict[int, EvalRecord]] = defaultdict(dict)
        for record in history.evals(folder):
            evals[record.env][record.step] = record
        if not evals:
            raise InputError(f"{path} has no eval reward. It takes an RL run with evals; score others with rl eval.")
        return cls(folder, flatten(tomllib.loads(folder.config.read_text(encoding="utf-8"))), dict(evals))

    @cached_property
    def code(self) -> str:
        """Tells apart runs whose loss or advantage had one name and different text."""
        return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(self.folder.sources.glob("*.py"))))).hexdigest()[:6]

    def last_eval(self, env: str) -> EvalRecord:
        return self.evals[env][max(self.evals[env])]

    def curve(self, env: str) -> dict[int, float]:
        """The sound evals that were the same test as the last."""
        last, rows = self.last_eval(env), sorted(self.evals[env].items())
        return {step: row.score for step, row in rows if row.is_same_test(last) and row.score is not None}

    def last_scores(self, env: str) -> dict[str, float]:
        rewards, last = defaultdict(list), self.last_eval(env)
        for row in history.eval_rollouts(self.folder, last):
            rewards[json.dumps([row["example_id"], row["prompt"]])].append(row["reward"])
        if not rewards or sum(map(len, rewards.values())) < last.rollouts:
            raise InputError(f"cannot read {self.folder.path / last.file}: it lacks some of the eval's rollouts.")
        return {example: fmean(values) for example, values in rewards.items()}


Arms = dict[str, dict[int, FinishedRun]]  # by name and seed. The first is the baseline


def arms_of(runs: list[FinishedRun]) -> Arms:
    """Runs that differ only in seed are one arm, which is named for the settings that set it apart."""
    keys = {key for run in runs for key in run.settings if key not in ("seed", "name") and not key.startswith("wandb.")}
    varied = sorted(key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1)
    names = [" ".join(f"{key}={run.settings.get(key, 'unset')}" for key in varied) or "same settings" for run in runs]
    arms: Arms = {}
    for name, run in zip(names, runs, strict=True):
        if len({each.code for other, each in zip(names, runs, strict=True) if other == name}) > 1:
            name += f" (source {run.code})"
        while run.settings["seed"] in arms.get(name, {}):
            name += " (again)"
        arms.setdefault(name, {})[run.settings["seed"]] = run
    if len(arms) < 2:
        raise InputError("these runs differ only in seed, so there is one arm and nothing to compare it with.")
    return arms


def summarise(arms: Arms) -> dict[str, list[dict[str, Any]]]:
    """For each environment that all runs evaluated, a row for each arm."""
    if not (envs := set.intersection(*(set(run.evals) for runs in arms.values() for run in runs.values()))):
        raise InputError("these runs have no evaluated environment in common.")
    report: dict[str, list[dict[str, Any]]] = {}
    for env in sorted(envs):
        check_comparable([run for runs in arms.values() for run in runs.values()], env)
        scores = {name: {seed: run.last_scores(env) for seed, run in runs.items()} for name, runs in arms.items()}
        baseline = next(iter(scores.values()))
        for name, own in scores.items():
            rewards = {seed: fmean(each.values()) for seed, each in own.items()}
            gap = None if own is baseline else difference(own, baseline)
            row = {"arm": name, "reward": fmean(rewards.values()), "seeds": rewards, "difference": gap and asdict(gap)}
            row["steps"] = {seed: max(run.evals[env]) for seed, run in arms[name].items()}
            report.setdefault(env, []).append(row | {"runs": [str(run.folder.path) for run in arms[name].values()]})
    return report


def check_comparable(runs: list[FinishedRun], env: str) -> None:
    """A difference between arms must be the models', and not that of their tests or of an unstated change."""
    for run in runs:
        if flaw := run.last_eval(env).flaw:
            raise InputError(
                f'the last eval of "{env}" in {run.folder.path} cannot be compared, since {flaw}. {RESCORE}'
            )
    _check_one_method(runs, env)
    for one, other in combinations(runs, 2):
        if change := _hidden_change(one, other, env):
            raise InputError(
                f"{one.folder.path} and {other.folder.path} had {change}, so they cannot be compared. {RESCORE}"
            )


def _hidden_change(one: FinishedRun, other: FinishedRun, env: str) -> str:
    tests = [(run.last_eval(env).fingerprint or "-").split("-")[:2] for run in (one, other)]
    same_seed = one.settings["seed"] == other.settings["seed"]  # an environment may draw its examples from the seed
    if tests[0][0] != tests[1][0]:
        return f'other versions of the environment "{env}"'
    if same_seed and tests[0] != tests[1]:
        return f'other eval examples in "{env}"'
    own, others = ({key: value for key, value in run.settings.items() if key.startswith("env")} for run in (one, other))
    if {key for key in own | others if ".rewards" in key and own.get(key) != others.get(key)} and not _has_own_eval(
        one
    ):
        return "other rewards"
    if same_seed and own == others and fingerprints.latest(one.folder) != fingerprints.latest(other.folder):
        return "the same settings, but other data or another environment to train on"
    return ""


def _has_own_eval(run: FinishedRun) -> bool:
    return any(key.startswith("eval.env") and value for key, value in run.settings.items())


def _check_one_method(runs: list[FinishedRun], env: str) -> None:
    """Greedy decoding alone can score well above sampling, which would pass for a better model."""
    unstated = [run for run in runs if "eval.sampling.temperature" not in run.settings]
    by_method = {(run.last_eval(env).sampling or {}).get("temperature") == 0: run for run in unstated}
    if len(by_method) > 1:
        raise InputError(
            f"{by_method[True].folder.path} was evaluated greedily, and {by_method[False].folder.path} by sampling. "
            + RESCORE
        )


def table(report: dict[str, list[dict[str, Any]]]) -> str:
    lines = []
    for env, rows in report.items():
        cells = [["arm", "reward", "by seed", "minus the first (95%)", "verdict"]]
        for row in rows:
            against = ["", "baseline" if row is rows[0] else "no seed and examples in common with the first"]
            if gap := row["difference"]:
                against = ["{:+.3f} ({:+.3f} to {:+.3f})".format(gap["mean"], *gap["interval"]), gap["verdict"]]
            seeds = " ".join(f"{reward:.3f}" for reward in row["seeds"].values())
            cells.append([row["arm"], f"{row['reward']:.3f}", seeds, *against])
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        steps = sorted({step for row in rows for step in row["steps"].values()})
        when = f"step {steps[0]}" if len(steps) == 1 else f"last steps that differ, from {steps[0]} to {steps[-1]}"
        lines += [f'Eval reward on "{env}", at {when}', ""]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells] + [""]
    if any(row["difference"] and row["difference"]["seeds"] == 1 for rows in report.values() for row in rows):
        lines.append("With one seed, an interval leaves out how much training itself varies. Use three or more.")
    return "\n".join(lines).rstrip()


def plot(arms: Arms, report: dict[str, list[dict[str, Any]]], file: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(10, 3.4 * len(report)), layout="constrained")
        for (curves, gaps), (env, rows) in zip(
            figure.subplots(len(report), 2, squeeze=False), report.items(), strict=True
        ):
            for number, (runs, row) in enumerate(zip(arms.values(), rows, strict=True)):
                for place, run in enumerate(runs.values()):
                    points, label = run.curve(env), None if place else row["arm"]
                    curves.plot(list(points), list(points.values()), ".-", color=f"C{number}", alpha=0.7, label=label)
                gap = row["difference"] or {"mean": 0, "interval": (0, 0)}
                gaps.errorbar(gap["mean"], -number, xerr=gap["interval"][1] - gap["mean"], fmt="o", color=f"C{number}")
            curves.set(title=f"{env}: a line for each seed", xlabel="step", ylabel="eval reward")
            curves.legend(frameon=False, fontsize="small")
            gaps.axvline(0, color="grey", linewidth=0.5)
            gaps.set(title="minus the first arm, with 95% intervals", yticks=[], xlabel="reward at the last step")
        figure.savefig(file, dpi=130)
