"""Keeps up with the trainer: records each step and seals each checkpoint, whatever the loop is waiting for."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from orchestrator.checkpoints import Checkpointer
from orchestrator.signals import Signals
from rl_core.events import Reporter
from rl_core.messages import Batch, Finish, Saved, StepDone, TrainBatch, Weights
from rl_core.network.transport import AsyncChannel


@dataclass
class TrainerClient:
    trainer: AsyncChannel
    steps: AsyncChannel
    checkpoints: Checkpointer
    record: Callable[[StepDone], Awaitable[None]]
    drop_untrained: Callable[[], Awaitable[None]] | None
    reporter: Reporter
    published: asyncio.Queue[Weights] = field(default_factory=asyncio.Queue)

    async def send(self, batch: Batch) -> None:
        self.checkpoints.note_batch(batch)
        await self.trainer.send(TrainBatch.of(batch))

    @asynccontextmanager
    async def open(self, signals: Signals) -> AsyncIterator[None]:
        """However the block ends, the trainer finishes its step and that step is saved."""
        following = asyncio.create_task(self._follow())
        following.add_done_callback(lambda _: signals.end())  # it ends early only by failing
        try:
            yield
        finally:
            signals.ending = True
            if signals.saves:
                self.reporter.status("waiting for the trainer to save")
                await self.trainer.send(Finish())
                await following
                if self.drop_untrained:
                    await self.drop_untrained()

    async def _follow(self) -> None:
        while True:
            match await self.steps.receive(StepDone | Saved | Finish):
                case StepDone() as done:
                    await self.record(done)
                    self.published.put_nowait(done.weights)
                case Saved(step):
                    await self.checkpoints.commit(step)
                case Finish():
                    return
