"""Only this module reads what a run has recorded: its steps in `metrics.jsonl`, and its evals in `evals.jsonl`.

Whatever shows, ranks or resumes a run asks here. So the last step, an eval's score and the best step each have one
meaning, in the terminal, on the page, in a comparison and in a model card.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

import msgspec

from rl_core import files
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.run import fingerprints
from rl_core.run.folder import RunFolder

StepRow = dict[str, Any]  # a row of metrics.jsonl, whose keys docs/reference/metrics.md lists


class EvalRecord(msgspec.Struct):
    """A row of `evals.jsonl`, with the fields that decide what the eval may be used for."""

    step: int
    split: str
    env: str
    reward: float | None  # as it was measured. To show or to rank an eval, use `score`
    examples: int = 0
    rollouts: int = 0
    errors: float = 0.0  # the share of the rollouts that failed
    verdict: str | None = None
    reward_range: tuple[float, float] = (0.0, 1.0)
    interval: tuple[float, float] | None = None
    file: str = ""  # of its rollouts, within the run folder
    # Run folder format 1 has none of these:
    missing: int | None = None
    held_out: bool | None = None
    fingerprint: str | None = None
    sampling: dict[str, Any] | None = None

    @property
    def flaw(self) -> str:
        """Says why the eval supports no claim, for better or worse. It is empty if the eval is sound."""
        missing = self.missing
        if missing is None:  # format 1 left every failed rollout out of the reward
            missing = round(self.errors * self.rollouts)
        if missing:
            return f"{missing:,} of {self.rollouts:,} rollouts are missing"
        return "it is broken" if self.verdict == "broken" else ""

    @property
    def score(self) -> float | None:
        """The mean reward of a sound eval. One with a flaw has no score."""
        return None if self.flaw else self.reward

    def is_same_test(self, other: "EvalRecord") -> bool:
        """Tells whether the two evals had the same examples, settings and environment."""
        return self.fingerprint == other.fingerprint


class ExampleLoss(msgspec.Struct):
    """A row of `validation/step_N.jsonl`, which has one for each of SFT's validation examples."""

    total: float  # the cross-entropy, summed over the assistant's tokens
    tokens: int


def steps(folder: RunFolder) -> Iterator[StepRow]:
    """Yields the row of each finished step, oldest first."""
    return files.read_rows(folder.metrics)


def recent_steps(folder: RunFolder) -> list[StepRow]:
    """Returns the rows at the end of the file, which is quick however long the run is."""
    return files.read_last_rows(folder.metrics)


def last_step(folder: RunFolder) -> int:
    """Returns the last step that was trained and recorded, or 0 before the first."""
    return max((row["step"] for row in steps(folder)), default=0)


def last_saved_step(folder: RunFolder) -> int:
    """Returns the step of the newest checkpoint, or 0 if there is none."""
    return max(files.by_step(folder.checkpoints), default=0)


def is_sft_step(row: StepRow) -> bool:
    return "val/loss" in row


def training_reward(row: StepRow) -> float | None:
    """Returns a step's mean reward. With difficulty filtering, the skipped examples count too."""
    return row.get("reward/unfiltered", row.get("reward/mean"))


def eval_reports(folder: RunFolder) -> list[dict[str, Any]]:
    """Returns every row of `evals.jsonl` with all its fields, for output as JSON."""
    return list(files.read_rows(folder.evals))


def all_evals(folder: RunFolder) -> list[EvalRecord]:
    """Returns the evals of both splits, in the order in which they ended."""
    try:
        return msgspec.convert(eval_reports(folder), list[EvalRecord])
    except msgspec.ValidationError as error:
        raise InputError(f"{folder.evals} is damaged: {error}.") from None


def evals(folder: RunFolder) -> list[EvalRecord]:
    """Returns the evals of the eval split. That leaves out the baseline, which is on training examples."""
    return [record for record in all_evals(folder) if record.split == "eval"]


def eval_rollouts(folder: RunFolder, record: EvalRecord) -> Iterator[dict[str, Any]]:
    return files.read_rows(folder.path / record.file)


def eval_rollouts_by_example(folder: RunFolder, record: EvalRecord) -> dict[tuple[int, int], list[dict[str, Any]]]:
    """Returns an eval's rollouts, without their turns, by the group's number and its example's id."""
    by_example: dict[tuple[int, int], list[dict[str, Any]]] = {}
    for rollout in eval_rollouts(folder, record):
        rollout.pop("turns", None)
        by_example.setdefault((rollout["group"], rollout["example_id"]), []).append(rollout)
    return by_example


def validation_losses(folder: RunFolder, step: int) -> list[ExampleLoss]:
    """Returns the losses after a step, or before training for step 0. It is empty if any is unknown or not finite."""
    try:
        return msgspec.convert(list(files.read_rows(folder.validation_file(step))), list[ExampleLoss])
    except msgspec.ValidationError:
        return []


def evals_since_best(folder: RunFolder, env: str, fingerprint: str) -> int:
    """Counts the scores of this test that have followed its best one. `eval.patience` limits that count."""
    records = [record for record in evals(folder) if (record.env, record.fingerprint) == (env, fingerprint)]
    scores = {record.step: record.score for record in records if record.score is not None}
    best = _step_of_highest(scores)
    return 0 if best is None else sum(step > best for step in scores)


def best_step(folder: RunFolder, config: Config) -> int | None:
    """Returns the checkpoint with the highest eval score, or in SFT with the lowest validation loss.

    If the examples or an environment changed during the run, only the evals since then count.
    """
    by_test = best_steps(folder, config)
    return by_test[-1] if by_test else None


def best_steps(folder: RunFolder, config: Config) -> list[int | None]:
    """Returns the best checkpoint by each test that the run has had. The latest test comes last."""
    scores_by_test = _validation_scores(folder) if config.is_sft else _eval_scores(folder, config)
    return [_step_of_highest(scores) for scores in scores_by_test]


def _step_of_highest(scores: Mapping[int, float]) -> int | None:
    """Of equal scores, the earliest is the best."""
    return max(sorted(scores), key=scores.__getitem__, default=None)


def _validation_scores(folder: RunFolder) -> list[dict[int, float]]:
    """Returns minus the validation loss of each checkpoint, before and after the last change of the examples."""
    saved = files.by_step(folder.checkpoints)
    changed_after = fingerprints.last_change(folder, "sft", "eval")
    before: dict[int, float] = {}
    after: dict[int, float] = {}
    for row in steps(folder):
        if row["step"] in saved and row["val/loss"] is not None:
            scores = before if row["step"] <= changed_after else after
            scores[row["step"]] = -row["val/loss"]
    return [before, after]


def _eval_scores(folder: RunFolder, config: Config) -> list[dict[int, float]]:
    """Returns for each test the score of each checkpoint, which is the mean over the evaluated environments."""
    saved = files.by_step(folder.checkpoints)
    by_step: dict[int, dict[str, EvalRecord]] = defaultdict(dict)
    for record in evals(folder):
        if record.step in saved:
            by_step[record.step][record.env] = record
    if not by_step:
        return []

    envs = {env.label for env in config.eval_envs}
    if not envs or not any(envs <= by_env.keys() for by_env in by_step.values()):
        envs = set(by_step[max(by_step)])  # a resume has changed the evals, or they are the default ones

    by_test: dict[tuple[str | None, ...], dict[int, float]] = {}
    for step, by_env in sorted(by_step.items()):
        if not envs <= by_env.keys():
            continue
        records = [by_env[env] for env in sorted(envs)]
        test = tuple(record.fingerprint for record in records)
        by_test[test] = by_test.pop(test, {})  # this moves the latest test to the end
        scores = [record.score for record in records if record.score is not None]
        if len(scores) == len(records):
            by_test[test][step] = fmean(scores)
    return list(by_test.values())
