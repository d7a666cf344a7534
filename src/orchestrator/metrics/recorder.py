"""This module records each RL step: its rollouts when the batch leaves, and its metrics when the trainer is done."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from orchestrator.metrics.batch_metrics import batch_metrics
from orchestrator.metrics.health.monitor import HealthMonitor
from orchestrator.metrics.rollout_files import write_rollouts
from orchestrator.metrics.writer import MetricsWriter
from orchestrator.worker.protocol import Failure
from rl_core.messages import Batch, Group, Metrics, StepDone
from rl_core.run.folder import RunFolder


@dataclass
class SentBatch:
    """A batch that the trainer has not finished yet."""

    batch: Batch
    metrics: Metrics
    rollouts_written: asyncio.Future[None]


class StepRecorder:
    """Joins a batch's metrics with the trainer's, and passes both on to the metrics writer and the health monitor."""

    def __init__(self, folder: RunFolder, writer: MetricsWriter, health: HealthMonitor, filters_examples: bool) -> None:
        self._folder = folder
        self._writer = writer
        self.health = health
        self._filters_examples = filters_examples
        self._sent: dict[int, SentBatch] = {}  # by step
        self._idle_since: float | None = None  # while no group is running
        self._idle_seconds = 0.0  # in the current step

    def note_inference(self, is_busy: bool) -> None:
        """Takes whether any group is running. While none is, inference is waiting for the trainer."""
        now = self._writer.elapsed()
        self._count_idle_time(now)
        self._idle_since = None if is_busy else now

    def note_batch(self, batch: Batch, replaced: list[Group], failures: dict[str, list[Failure]]) -> None:
        """Measures a batch that is about to be sent, and starts writing its rollouts in a thread."""
        metrics = batch_metrics(batch, replaced, self._filters_examples)
        metrics["rollouts/errors"] = sum(map(len, failures.values()))
        path = self._rollouts_file(batch.step)
        written = asyncio.get_running_loop().run_in_executor(None, write_rollouts, path, batch.groups + replaced)
        self._sent[batch.step] = SentBatch(batch, metrics, written)
        self.health.note_batch(batch, replaced, failures)

    async def note_step(self, done: StepDone) -> None:
        """Writes the row of a step that the trainer has finished, once its rollouts are on disk."""
        sent = self._sent.pop(done.weights.version)
        await sent.rollouts_written
        now = self._writer.elapsed()
        self._count_idle_time(now)
        sampled_tokens = sent.metrics["tokens/sampled"] or 0
        metrics: Metrics = {
            "time/inference_waited": self._idle_seconds,
            "speed/sampled": sampled_tokens / self._writer.step_seconds(now),
            **sent.metrics,
            **done.metrics,
        }
        if trainer_waited := metrics.get("time/trainer_waited"):
            # For its first batch the trainer has also waited through the baseline, which is no part of the step.
            metrics["time/trainer_waited"] = min(trainer_waited, self._writer.step_seconds(now))
        self._idle_seconds = 0.0
        row = self._writer.write_step(sent.batch.step, now, metrics, sent.batch.groups)
        self.health.note_step(row)

    async def delete_untrained_rollouts(self) -> None:
        """Deletes the files of the batches that the trainer had not begun when it was stopped."""
        for step, sent in self._sent.items():
            await sent.rollouts_written
            self._rollouts_file(step).unlink()

    def _count_idle_time(self, now: float) -> None:
        if self._idle_since is not None:
            self._idle_seconds += now - self._idle_since
            self._idle_since = now

    def _rollouts_file(self, step: int) -> Path:
        return self._folder.rollouts / f"step_{step}.jsonl"
