"""This module holds the orchestrator's loop for RL, which is `RlLoop.train`.

The loop waits on one queue, the inbox, for one of two things:

- A finished group, from `_collect` once the environment has scored it. That may fill a batch, which releases
  the trainer.
- A new version, from `_follow_trainer` once the trainer has written a step's weights. That lets more groups start.

It has one other long wait: when an eval is due, the round before it must end first, and no batch or group starts.
Meanwhile `_follow_trainer` goes on recording steps and committing checkpoints, which is why it is a task of its own.
"""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.algorithm.algorithms import Algorithms
from orchestrator.checkpoints import RlCheckpointer
from orchestrator.evals.periodic import PeriodicEvals
from orchestrator.generation.device_owner import DeviceOwner
from orchestrator.generation.router import Router
from orchestrator.metrics.recorder import StepRecorder
from orchestrator.rollouts.groups import GroupCollector
from orchestrator.schedule import Schedule, Ticket
from orchestrator.trainer_client import TrainerClient
from rl_core.events import Reporter
from rl_core.messages import Batch, Group, Saved, StepDone, Weights

STATUS_SECONDS = 1


class FinishedGroup(NamedTuple):
    ticket: Ticket
    group: Group | None  # None if it cannot be trained on, so that another example takes its place


@dataclass
class RlLoop:
    """Keeps the inference servers and the trainer busy, within the bound on staleness."""

    schedule: Schedule  # decides which groups may start, and which make the next batch
    groups: GroupCollector  # draws examples, and runs, scores and annotates their rollouts
    algorithms: Algorithms
    trainer: TrainerClient
    router: Router  # reaches the inference servers
    evals: PeriodicEvals
    checkpoints: RlCheckpointer
    recorder: StepRecorder  # writes rollouts and metrics, and watches the run's health
    reporter: Reporter
    device: DeviceOwner = field(default_factory=DeviceOwner)  # matters only if the services take turns on one

    _inbox: asyncio.Queue[FinishedGroup | Weights] = field(default_factory=asyncio.Queue, init=False)
    _running: dict[Ticket, asyncio.Task[None]] = field(default_factory=dict, init=False)

    async def train(self, tasks: asyncio.TaskGroup) -> None:
        """Runs until the trainer has finished the last step. Groups and evals run in the background, in `tasks`."""
        weights = self.router.versions.newest
        await self.evals.start_if_due(weights, tasks)

        while weights.version < self.schedule.last_step:
            # Send full batches, while the trainer has fewer than two.
            while batch := self.schedule.take_batch(weights.version):
                self.algorithms.assign_advantages(batch.groups)
                await self._send_to_trainer(batch)
                if self._should_stop_early():
                    self.schedule.end()

            # Start as many groups as max_staleness allows.
            tickets = self.schedule.admit(weights.version)
            self._start_groups(tickets, tasks)

            # Wait for a group to finish, or for the trainer's next version.
            match await self._inbox.get():
                case FinishedGroup(ticket, group):
                    del self._running[ticket]
                    self.schedule.finish(ticket, group)
                case Weights() as weights:
                    await self.device.give_to_inference()
                    self.router.load_weights(weights)
                    is_last = weights.version == self.schedule.last_step
                    await self.evals.start_if_due(weights, tasks, is_last)
            await self.router.drop_unused_weights()

    async def run(self) -> None:
        """Runs `train` with its background tasks, and then waits for the last eval and the last checkpoint."""
        async with self.trainer.training(self._follow_trainer), asyncio.TaskGroup() as tasks:
            status = tasks.create_task(self._report_status())
            await self.train(tasks)
            status.cancel()
            for task in self._running.values():  # groups are left over only when the run ends early
                task.cancel()

    async def _follow_trainer(self) -> None:
        """Records each step and commits each checkpoint, until the trainer has finished."""
        async for message in self.trainer.progress():
            match message:
                case StepDone() as done:
                    await self.recorder.note_step(done)
                    self.evals.note_version(done.weights)
                    self._inbox.put_nowait(done.weights)
                case Saved(step):
                    await self.checkpoints.commit(step)
        await self.recorder.delete_untrained_rollouts()

    def _start_groups(self, tickets: list[Ticket], tasks: asyncio.TaskGroup) -> None:
        for ticket, group in zip(tickets, self.groups.start(len(tickets)), strict=True):
            self._running[ticket] = tasks.create_task(self._collect(ticket, group))
        self.recorder.note_inference(is_busy=bool(self._running))

    async def _collect(self, ticket: Ticket, group: Awaitable[Group | None]) -> None:
        self._inbox.put_nowait(FinishedGroup(ticket, await group))

    async def _send_to_trainer(self, batch: Batch) -> None:
        replaced, failures = self.groups.close_batch(batch)
        self.recorder.note_batch(batch, replaced, failures)
        self.checkpoints.plan_checkpoint(batch)
        await self.device.give_to_trainer()
        await self.trainer.send_batch(batch)

    def _should_stop_early(self) -> bool:
        return self.recorder.health.has_no_signal or self.evals.early_stopping.is_out_of_patience

    async def _report_status(self) -> None:
        """Says what the loop is waiting for, whenever that changes."""
        reported = ""
        while True:
            next_version = self.router.versions.newest.version + 1
            awaited = self.groups.describe_running() or f"version {next_version} from the trainer"
            if awaited != reported:
                self.reporter.status(f"waiting for {awaited}")
                reported = awaited
            await asyncio.sleep(STATUS_SECONDS)
