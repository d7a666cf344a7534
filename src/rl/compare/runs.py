"""Reads finished runs, and sorts them into arms."""

import hashlib
import json
import sys
import tomllib
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from rl.compare.curves import Curve, Point
from rl_core.config.keys import flatten
from rl_core.errors import InputError
from rl_core.run import history
from rl_core.run.folder import RunFolder
from rl_core.run.history import EvalRecord


@dataclass
class FinishedRun:
    """The settings and the evals of a run that has a final/."""

    folder: RunFolder
    settings: dict[str, Any]  # by dotted key
    evals: dict[str, dict[int, EvalRecord]]  # by environment and step

    @classmethod
    def read(cls, path: Path) -> Self:
        folder = RunFolder(path)
        if not folder.final.exists():
            raise InputError(f"{path} is not a finished run: it has no final/.")
        evals: dict[str, dict[int, EvalRecord]] = defaultdict(dict)
        for record in history.evals(folder):
            evals[record.env][record.step] = record
        if not evals:
            raise InputError(f"{path} has no eval reward. It takes an RL run with evals; score others with rl eval.")
        return cls(folder, stored_settings(folder), dict(evals))

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @cached_property
    def source_hash(self) -> str:
        """A short hash that tells apart runs whose loss or advantage had one name and different text."""
        texts = [path.read_bytes() for path in sorted(self.folder.sources.glob("*.py"))]
        return hashlib.sha256(b"".join(texts)).hexdigest()[:6]

    def last_eval(self, env: str) -> EvalRecord:
        by_step = self.evals[env]
        return by_step[max(by_step)]

    def curve(self, env: str) -> Curve:
        """Returns each sound eval that was the same test as the last one, and whose rollouts are still there."""
        last = self.last_eval(env)
        points = []
        for step, record in sorted(self.evals[env].items()):
            if record.flaw or not record.is_same_test(last):
                continue
            if scores := self._scores_by_example(record):
                points.append(Point(step, self._tokens_until(step), scores, record.interval))
        if not points or points[-1].step != last.step:
            raise InputError(f"cannot read {self.folder.path / last.file}: it lacks some of the eval's rollouts.")
        return points

    def _scores_by_example(self, record: EvalRecord) -> dict[str, float]:
        """Returns the mean reward of each example in an eval. It is empty if the eval's file lacks rollouts."""
        rewards_by_example = defaultdict(list)
        for rollout in history.eval_rollouts(self.folder, record):
            example = json.dumps([rollout["example_id"], rollout["prompt"]])
            rewards_by_example[sys.intern(example)].append(rollout["reward"])  # all evals share one copy of a prompt
        if sum(map(len, rewards_by_example.values())) < record.rollouts:
            return {}
        return {example: fmean(rewards) for example, rewards in rewards_by_example.items()}

    @cached_property
    def _tokens_by_step(self) -> dict[int, int | None]:
        return {row["step"]: row.get("tokens/sampled") for row in history.steps(self.folder)}

    def _tokens_until(self, last_step: int) -> int:
        """Returns the tokens that were sampled for the steps up to this one. Those of evals do not count."""
        total = 0
        for step in range(1, last_step + 1):
            tokens = self._tokens_by_step.get(step)
            if tokens is None:
                raise InputError(f"cannot read {self.folder.metrics}: it lacks tokens/sampled for step {step}.")
            total += tokens
        return total


Arms = dict[str, dict[int, FinishedRun]]  # by name and seed. The first is the baseline


def stored_settings(folder: RunFolder) -> dict[str, Any]:
    """Returns the run's config.toml by dotted key, without the defaults that loading it would add."""
    return settings_of(folder.config.read_text(encoding="utf-8"))


def settings_of(config_text: str) -> dict[str, Any]:
    settings = flatten(tomllib.loads(config_text))
    settings.pop("optimizer.replayed_rates", None)  # they are the first arm's, so they do not tell arms apart
    return settings


def all_runs_of(arms: Arms) -> list[FinishedRun]:
    return [run for runs in arms.values() for run in runs.values()]


def read_arms(paths: list[Path]) -> Arms:
    """Reads the runs in these folders. Runs that differ only in seed are one arm."""
    runs = [FinishedRun.read(folder) for path in paths for folder in _run_folders(path)]
    names = _names_by_settings(runs)
    hashes_by_name = defaultdict(set)
    for name, run in zip(names, runs, strict=True):
        hashes_by_name[name].add(run.source_hash)

    arms: Arms = {}
    for name, run in zip(names, runs, strict=True):
        if len(hashes_by_name[name]) > 1:
            name += f" (source {run.source_hash})"
        while run.seed in arms.get(name, {}):
            name += " (again)"
        arms.setdefault(name, {})[run.seed] = run
    if len(arms) < 2:
        raise InputError("these runs differ only in seed, so there is one arm and nothing to compare it with.")
    return arms


def _run_folders(path: Path) -> list[Path]:
    """Returns the finished runs of a comparison's folder, in the order of its arms. Any other folder is one run."""

    def arm_order(final: Path) -> tuple[int, Path]:
        arm_number, _, _ = final.parents[1].name.partition("-")
        return len(arm_number), final  # so that arm 10 follows arm 9

    finals = sorted(path.glob("[0-9]*-*/seed-*/final"), key=arm_order)
    return [final.parent for final in finals] or [path]


def _names_by_settings(runs: list[FinishedRun]) -> list[str]:
    """Names each run for the settings in which the runs differ."""
    varied_keys = []
    for key in sorted({key for run in runs for key in run.settings}):
        if key in ("seed", "name") or key.startswith("wandb."):
            continue
        values = {repr(run.settings.get(key)) for run in runs}
        if len(values) > 1:
            varied_keys.append(key)

    names = []
    for run in runs:
        settings = [f"{key}={run.settings.get(key, 'unset')}" for key in varied_keys]
        names.append(" ".join(settings) or "same settings")
    return names
