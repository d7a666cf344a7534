"""SFT's loop, against a fake trainer."""

import asyncio
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock, Mock

from orchestrator.metrics.writer import MetricsWriter
from orchestrator.sft.loop import SftLoop
from rl_core.messages import Group, Rollout, Saved, StepDone, Turn, Weights
from rl_core.run.folder import RunFolder
from support.runs import rows


class FakeBatches:
    training_rows = range(8)
    seen = 0

    def take(self, size):
        self.seen += size
        return [Group("sft", 0, [Rollout([Turn([1], [2, 3, 4], [0.0] * 3, "stop", 0)], 0.0)])] * size


class SlowTrainer:
    def __init__(self):
        self.batches = asyncio.Queue()
        self.steps_done = 0
        self.most_unfinished = 0

    async def send_batch(self, batch):
        self.most_unfinished = max(self.most_unfinished, batch.step - self.steps_done)
        self.batches.put_nowait(batch)

    async def progress(self):
        while batch := await self.batches.get():
            await asyncio.sleep(0.05)
            self.steps_done = batch.step
            yield StepDone(Weights("", batch.step), {"val/loss": 1.5} if batch.validate else {})
            if batch.validate:
                yield Saved(batch.step)

    @asynccontextmanager
    async def training(self, follow_progress):
        follower = asyncio.create_task(follow_progress())
        yield
        self.batches.put_nowait(None)
        await follower


async def test_it_stays_one_batch_ahead_and_records_each_step_with_its_own_place_in_the_data(tmp_path):
    folder = RunFolder(tmp_path)
    trainer = SlowTrainer()
    checkpoints = Mock(commit=AsyncMock())
    writer = MetricsWriter(folder, wandb=None)
    loop = SftLoop(
        FakeBatches(), trainer, checkpoints, writer, batch_size=2, validation_interval=2, steps_done=0, last_step=5
    )
    await loop.run()

    assert trainer.most_unfinished == 2
    assert [call.args for call in checkpoints.commit.await_args_list] == [(2,), (4,), (5,)]
    metrics = rows(folder.metrics)
    assert [row["examples/seen"] for row in metrics] == [2, 4, 6, 8, 10]
    assert [row["val/loss"] for row in metrics] == [None, 1.5, None, 1.5, 1.5]
    assert (metrics[-1]["passes"], metrics[-1]["tokens/assistant"], metrics[-1]["reward/mean"]) == (1.25, 6, None)
