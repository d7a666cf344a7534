"""This module holds the orchestrator's loop for SFT, which is `SftLoop.train`.

It stays one batch ahead of the trainer, and waits for nothing else. `_follow_trainer` releases it after each step.
"""

import asyncio
from dataclasses import dataclass, field

from orchestrator.checkpoints import Checkpointer
from orchestrator.metrics.writer import MetricsWriter
from orchestrator.schedule import BATCHES_AHEAD
from orchestrator.sft.batches import SftBatches
from orchestrator.trainer_client import TrainerClient
from rl_core.messages import Batch, Group, Metrics, Saved, StepDone

# An SFT row has these as null.
RL_ONLY_METRICS = ("reward/mean", "groups/flat", "mismatch_kl", "mismatch_median", "staleness/max", "tokens/sampled")


@dataclass
class SftLoop:
    """Tokenizes each batch while the trainer works on the one before."""

    batches: SftBatches
    trainer: TrainerClient
    checkpoints: Checkpointer
    writer: MetricsWriter
    batch_size: int
    validation_interval: int | None  # None if no example is held out
    steps_done: int
    last_step: int

    _finished_steps: asyncio.Queue[int] = field(default_factory=asyncio.Queue, init=False)
    _batch_metrics: dict[int, Metrics] = field(default_factory=dict, init=False)  # by step, until it is trained

    async def train(self) -> None:
        """Runs until the trainer has finished the last step."""
        for step in range(self.steps_done + 1, self.last_step + 1):
            groups = await asyncio.to_thread(self.batches.take, self.batch_size)
            await self._wait_for_step(step - BATCHES_AHEAD)
            self._batch_metrics[step] = self._measure(groups)
            batch = Batch(step, groups, validate=self._is_validated(step))
            self.checkpoints.plan_checkpoint(batch)
            await self.trainer.send_batch(batch)
        await self._wait_for_step(self.last_step)

    async def run(self) -> None:
        """Runs `train`, and then waits for the last checkpoint."""
        async with self.trainer.training(self._follow_trainer):
            await self.train()

    async def _follow_trainer(self) -> None:
        """Records each step and commits each checkpoint, until the trainer has finished."""
        async for message in self.trainer.progress():
            match message:
                case StepDone() as done:
                    self._record(done)
                    self._finished_steps.put_nowait(done.weights.version)
                case Saved(step):
                    await self.checkpoints.commit(step)

    async def _wait_for_step(self, step: int) -> None:
        while self.steps_done < step:
            self.steps_done = await self._finished_steps.get()

    def _is_validated(self, step: int) -> bool:
        if self.validation_interval is None:
            return False
        return step % self.validation_interval == 0 or step == self.last_step

    def _measure(self, groups: list[Group]) -> Metrics:
        return {
            "examples/seen": self.batches.seen,
            "passes": self.batches.seen / len(self.batches.training_rows),
            "tokens/assistant": sum(rollout.sampled_tokens for group in groups for rollout in group.rollouts),
        }

    def _record(self, done: StepDone) -> None:
        step = done.weights.version
        metrics: Metrics = {
            "val/loss": None,  # unless the trainer has one. Readers know an SFT row by this key
            **self._batch_metrics.pop(step),
            **done.metrics,
            **dict.fromkeys(RL_ONLY_METRICS),
        }
        self.writer.write_step(step, self.writer.elapsed(), metrics)
