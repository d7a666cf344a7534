"""What a run keeps of each step: its rollouts, and one row of metrics."""

import time
from collections import defaultdict
from statistics import fmean
from typing import Any

import msgspec

from orchestrator.tracking import Tracker
from rl_core.messages import Batch, Metrics, StepDone
from rl_core.run_folder import RunFolder


def batch_metrics(batch: Batch) -> Metrics:
    rollouts = [rollout for group in batch.groups for rollout in group.rollouts]
    lengths = [rollout.sampled_tokens for rollout in rollouts]
    staleness = [batch.step - 1 - min(turn.version for turn in rollout.turns) for rollout in rollouts]
    by_env: dict[str, list[float]] = defaultdict(list)
    for group in batch.groups:
        by_env[group.env] += [rollout.reward for rollout in group.rollouts]
    return {
        "reward/mean": fmean(rollout.reward for rollout in rollouts),
        **{f"env/{env}/reward": fmean(rewards) for env, rewards in by_env.items()},
        "groups/flat": fmean(group.flat for group in batch.groups),
        "rollouts/scored": len(rollouts),
        "rollouts/truncated": fmean(rollout.truncated for rollout in rollouts),
        "length/prompt": fmean(len(rollout.turns[0].prompt_ids) for rollout in rollouts),
        "length/mean": fmean(lengths),
        "length/max": max(lengths),
        "staleness/mean": fmean(staleness),
        "staleness/max": max(staleness),
        "tokens/sampled": sum(lengths),
    }


def rollout_rows(batch: Batch) -> list[dict[str, Any]]:
    return [
        {"env": group.env, "example_id": group.example_id, "group": number}
        | {"started": round(group.started, 3), "finished": round(group.finished, 3)}
        | msgspec.structs.asdict(rollout)
        for number, group in enumerate(batch.groups)
        for rollout in group.rollouts
    ]


class Records:
    def __init__(self, folder: RunFolder, tracker: Tracker | None) -> None:
        self._folder, self._tracker = folder, tracker
        self._start = time.monotonic()
        self._last_step_ended = 0.0
        self._training: dict[int, tuple[Batch, int]] = {}

    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def batch_sent(self, batch: Batch, errors: int) -> None:
        self._training[batch.step] = batch, errors
        lines = msgspec.json.Encoder().encode_lines(rollout_rows(batch))
        (self._folder.rollouts / f"step_{batch.step}.jsonl").write_bytes(lines)

    def step_done(self, done: StepDone) -> None:
        batch, errors = self._training.pop(done.weights.version)
        now = self.elapsed()
        row: Metrics = {"step": batch.step, "time/elapsed": now, "time/step": now - self._last_step_ended}
        row |= batch_metrics(batch) | {"rollouts/errors": errors} | done.metrics
        self._last_step_ended = now
        with self._folder.metrics.open("ab") as file:
            file.write(msgspec.json.encode(row) + b"\n")  # NaN and infinity become null
        if self._tracker:
            self._tracker.log(batch, row)
