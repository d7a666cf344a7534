"""What a run keeps of each step: its rollouts, and one row of metrics."""

import asyncio
import time
from collections import defaultdict
from statistics import fmean
from typing import Any

import msgspec

from orchestrator.metrics.verdict import part_means
from orchestrator.metrics.wandb_logger import WandbLogger
from rl_core.messages import Batch, Group, Metrics, StepDone
from rl_core.run import history
from rl_core.run.folder import RunFolder


def batch_metrics(batch: Batch, replaced: list[Group], filtered: bool) -> Metrics:
    """Groups that a refill replaced count in every figure but staleness, since they were not trained on."""
    groups = batch.groups + replaced
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    lengths = [rollout.sampled_tokens for rollout in rollouts]
    trained = [rollout for group in batch.groups for rollout in group.rollouts]
    staleness = [batch.step - 1 - min(turn.version for turn in rollout.turns) for rollout in trained]
    metrics: Metrics = {
        "reward/mean": fmean(rollout.reward for rollout in rollouts),
        "groups/flat": fmean(group.flat for group in groups),
        "rollouts/scored": len(rollouts),
        "rollouts/truncated": fmean(rollout.truncated for rollout in rollouts),
        "rollouts/rewritten": sum(rollout.rewritten for rollout in rollouts),
        "length/prompt": fmean(len(rollout.turns[0].prompt_ids) for rollout in rollouts),
        "length/mean": fmean(lengths),
        "length/max": max(lengths),
        "staleness/mean": fmean(staleness),
        "staleness/max": max(staleness),
        "tokens/sampled": sum(lengths),
    }
    by_env: dict[str, list[Group]] = defaultdict(list)
    for group in groups:
        by_env[group.env].append(group)
    for env, own in by_env.items():
        share = {"share": fmean(group.env == env for group in batch.groups)}
        unfiltered = {"reward_unfiltered": _unfiltered(own)} if filtered else {}
        metrics |= {f"env/{env}/{name}": value for name, value in (_env_metrics(own) | unfiltered | share).items()}
    if filtered:
        metrics["reward/unfiltered"] = sum(_unfiltered(own) * len(own) for own in by_env.values()) / len(groups)
        metrics |= {"groups/skipped": sum(group.skipped for group in groups), "groups/replaced": len(replaced)}
    return metrics


def _env_metrics(groups: list[Group]) -> dict[str, float]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    return {
        "reward": fmean(rollout.reward for rollout in rollouts),
        "flat": fmean(group.flat for group in groups),
        "truncated": fmean(rollout.truncated for rollout in rollouts),
        "length": fmean(rollout.sampled_tokens for rollout in rollouts),
        "turns": fmean(len(rollout.turns) for rollout in rollouts),
    } | {f"parts/{name}": mean for name, mean in part_means(rollouts).items()}


def _unfiltered(groups: list[Group]) -> float:
    """The mean reward had no example been skipped. A skipped one counts with the reward it last had."""
    return sum(group.mean + group.skipped_reward for group in groups) / sum(1 + group.skipped for group in groups)


def rollout_rows(groups: list[Group]) -> list[dict[str, Any]]:
    return [
        {"env": group.env, "example_id": group.example_id, "group": number, "answer": group.answer}
        | {"started": round(group.started, 3), "finished": round(group.finished, 3)}
        | msgspec.structs.asdict(rollout)
        for number, group in enumerate(groups)
        for rollout in group.rollouts
    ]


class MetricsWriter:
    def __init__(self, folder: RunFolder, tracker: WandbLogger | None, filtered: bool) -> None:
        self._folder, self._tracker, self._filtered = folder, tracker, filtered
        self._last_step_ended = max((row["time/elapsed"] for row in history.steps(folder)), default=0.0)
        self._start = time.monotonic() - self._last_step_ended
        self._training: dict[int, tuple[Batch, Metrics, asyncio.Future[None]]] = {}
        self._sampling, self._noted, self._idle_seconds = True, self._last_step_ended, 0.0

    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def note_sampling(self, sampling: bool) -> None:
        """While no group runs, inference is waiting for the trainer."""
        now = self.elapsed()
        self._idle_seconds += (now - self._noted) * (not self._sampling)
        self._sampling, self._noted = sampling, now

    def batch_sent(self, batch: Batch, replaced: list[Group], errors: int) -> None:
        def write() -> None:
            lines = msgspec.json.Encoder().encode_lines(rollout_rows(batch.groups + replaced))
            (self._folder.rollouts / f"step_{batch.step}.jsonl").write_bytes(lines)

        metrics = batch_metrics(batch, replaced, self._filtered) | {"rollouts/errors": errors}
        self._training[batch.step] = batch, metrics, asyncio.get_running_loop().run_in_executor(None, write)

    async def drop_untrained(self) -> None:
        for step, (_, _, written) in self._training.items():
            await written
            (self._folder.rollouts / f"step_{step}.jsonl").unlink()

    async def step_done(self, done: StepDone) -> Metrics:
        batch, metrics, written = self._training.pop(done.weights.version)
        await written
        self.note_sampling(self._sampling)
        now = self.elapsed()
        seconds = now - self._last_step_ended
        row: Metrics = {"step": batch.step, "time/elapsed": now, "time/step": seconds}
        row |= {
            "time/inference_waited": self._idle_seconds,
            "speed/sampled": (metrics["tokens/sampled"] or 0) / seconds,
        }
        row |= metrics | done.metrics
        self._idle_seconds = 0.0
        self._last_step_ended = now
        with self._folder.metrics.open("ab") as file:
            file.write(msgspec.json.encode(row) + b"\n")  # NaN and infinity become null
        if self._tracker:
            self._tracker.log(batch, row)
        return row
