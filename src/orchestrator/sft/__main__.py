"""SFT's loop. It waits only for the trainer, and stays one batch ahead of it."""

import asyncio
import time
from contextlib import AsyncExitStack, suppress
from functools import partial

import msgspec

from orchestrator.checkpoints import Checkpointer
from orchestrator.generation.chat_template import ChatTemplate, import_transformers_without_torch
from orchestrator.metrics.wandb_logger import WandbLogger
from orchestrator.schedule import BATCHES_AHEAD
from orchestrator.sft.batches import SftBatches
from orchestrator.sft.data import read_data
from orchestrator.signals import Signals
from orchestrator.trainer_client import TrainerClient
from rl_core.config import Config
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.messages import Batch, Finish, Metrics, StepDone, Validation
from rl_core.network.transport import AsyncChannel
from rl_core.run import fingerprints, history
from rl_core.service import run_service
from rl_envs._notes import Listener

ONLY_IN_RL = ("reward/mean", "groups/flat", "mismatch_kl", "mismatch_median", "staleness/max", "tokens/sampled")


class SftMetricsWriter:
    def __init__(self, launch: Launch, tracker: WandbLogger | None) -> None:
        self._path, self._tracker = launch.folder.metrics, tracker
        last = [{"time/elapsed": 0.0, "examples/seen": 0}, *history.steps(launch.folder)][-1]
        self.seen, self._elapsed, self._ticked = int(last["examples/seen"]), last["time/elapsed"], time.monotonic()
        self.sent: dict[int, Metrics] = {}

    async def step_done(self, done: StepDone) -> None:
        step, seconds = done.weights.version, time.monotonic() - self._ticked
        self._elapsed, self._ticked = self._elapsed + seconds, self._ticked + seconds
        row: Metrics = {"step": step, "time/elapsed": self._elapsed, "time/step": seconds, "val/loss": None}
        row |= self.sent.pop(step) | done.metrics | dict.fromkeys(ONLY_IN_RL)
        with self._path.open("ab") as file:
            file.write(msgspec.json.encode(row) + b"\n")
        if self._tracker:
            self._tracker.log(Batch(step, []), row)


def _load_supply(config: Config, launch: Launch, chat: ChatTemplate, reporter: Reporter, seen: int) -> SftBatches:
    assert config.sft
    folder, listener = launch.folder, Listener(reporter.stage, partial(reporter.write, "caveat"))
    examples = read_data(config.sft, config.model, listener, any_split=folder.read_stamp().format == 1)
    supply = SftBatches(config, examples, chat, reporter, seen, folder.split_rule())
    if keys := fingerprints.record(folder, launch.step, "sft", supply.fingerprints()):
        effect = " Validation losses from now on are not compared with those before." if "eval" in keys else ""
        reporter.write("caveat", f"the {fingerprints.in_words(keys)} changed after step {launch.step}.{effect}")
    return supply


async def teach(config: Config, launch: Launch, reporter: Reporter) -> None:
    assert config.sft
    signals = Signals()
    async with AsyncExitStack() as stack:
        trainer, steps = (AsyncChannel(launch.address(name), launch.attempt) for name in ("trainer", "steps"))
        tracker = WandbLogger.started(config, launch, reporter, stack)
        reporter.status("reading the data")
        chat, records = ChatTemplate(launch.model_dir, config.trust_remote_code), SftMetricsWriter(launch, tracker)
        supply = _load_supply(config, launch, chat, reporter, records.seen)
        held_out, size = supply.validation(), len(supply.training)
        passes = config.max_steps * config.batch_size / size
        reporter.stage(
            f"data ready: {size:,} examples for {passes:.2g} passes. "
            f"{supply.held_out:,} are held out, and {len(held_out):,} of those give the validation loss"
        )
        reporter.status("waiting for the trainer")
        await trainer.send(Validation.of(held_out))
        if launch.dry_run:
            supply.take(config.batch_size)
            await trainer.send(Finish())
            await steps.receive(Finish)
            return

        checkpoints = Checkpointer(config, launch)
        ledger = TrainerClient(trainer, steps, checkpoints, records.step_done, None, reporter)
        async with ledger.open(signals):
            version = launch.step
            for step in range(launch.step + 1, config.max_steps + 1):
                groups = await asyncio.to_thread(supply.take, config.batch_size)
                while step > version + BATCHES_AHEAD:
                    version = (await ledger.published.get()).version
                tokens = sum(group.rollouts[0].sampled_tokens for group in groups)
                records.sent[step] = {
                    "examples/seen": supply.seen,
                    "passes": supply.seen / size,
                    "tokens/assistant": tokens,
                }
                due = step % config.sft.validation_interval == 0 or step == config.max_steps
                await ledger.send(Batch(step, groups, validate=due and bool(held_out)))
            while version < config.max_steps:
                version = (await ledger.published.get()).version
        checkpoints.complete()


def main(config: Config, launch: Launch, reporter: Reporter) -> None:
    import_transformers_without_torch()
    with suppress(asyncio.CancelledError):  # it was told to end
        asyncio.run(teach(config, launch, reporter))


if __name__ == "__main__":
    run_service("orchestrator", main)
