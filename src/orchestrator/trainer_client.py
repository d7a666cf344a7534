"""This module is the orchestrator's end of its conversation with the trainer, which `rl_core.messages` lays out."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager

from orchestrator.signals import Signals
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.messages import (
    Batch,
    DeviceFree,
    Finish,
    Group,
    ProbeSamples,
    ProbeScores,
    Ready,
    Saved,
    StepDone,
    TrainBatch,
    Validation,
)
from rl_core.network.transport import AsyncChannel


class TrainerClient:
    """Sends the trainer its batches, hears of its steps, and has it save before the orchestrator ends."""

    def __init__(self, launch: Launch, signals: Signals, reporter: Reporter) -> None:
        self._requests = AsyncChannel(launch.address("trainer"), launch.attempt)
        self._steps = AsyncChannel(launch.address("steps"), launch.attempt)
        self._signals = signals
        self._reporter = reporter

    async def wait_until_ready(self, waits_for_device: bool = False) -> Ready:
        if waits_for_device:
            await self._requests.send(DeviceFree())
        return await self._requests.receive(Ready)

    async def score_probe(self, samples: ProbeSamples) -> ProbeScores:
        """Returns the trainer's logprobs of the server's samples, for the weight-sync check."""
        await self._requests.send(samples)
        return await self._requests.receive(ProbeScores)

    async def send_validation(self, groups: list[Group]) -> None:
        """Sends SFT's held-out examples, which must precede the first batch."""
        await self._requests.send(Validation.of(groups))

    async def send_batch(self, batch: Batch) -> None:
        await self._requests.send(TrainBatch.of(batch))

    async def progress(self) -> AsyncIterator[StepDone | Saved]:
        """Yields a message for each step and for each checkpoint, until the trainer has finished."""
        while True:
            message = await self._steps.receive(StepDone | Saved | Finish)
            if isinstance(message, Finish):
                return
            yield message

    @asynccontextmanager
    async def training(self, follow_progress: Callable[[], Coroutine[None, None, None]]) -> AsyncIterator[None]:
        """Runs `follow_progress`, which reads `progress()`, beside the block.

        However the block ends, the trainer finishes its step and that step is saved, unless the trainer is gone.
        """
        follower = asyncio.create_task(follow_progress())
        follower.add_done_callback(lambda _: self._signals.end())  # it ends before the block only by failing
        try:
            yield
        finally:
            self._signals.is_ending = True
            if self._signals.should_save:
                self._reporter.status("waiting for the trainer to save")
                await self._requests.send(Finish())
                await follower

    async def finish_without_training(self) -> None:
        """Ends the trainer of a dry run, and waits for its answer."""
        await self._requests.send(Finish())
        await self._steps.receive(Finish)
