"""The orchestrator's loop.

It waits for one of two things. A finished group may complete a batch, which releases the trainer.
A finished step brings a new version, which lets more groups start.
"""

import asyncio
from collections.abc import Awaitable, Callable

from orchestrator import advantages
from orchestrator.failures import Failures
from orchestrator.records import Records
from orchestrator.schedule import Schedule, Ticket
from orchestrator.versions import Versions
from orchestrator.worker.protocol import Failed
from rl_core.config import Config
from rl_core.events import Reporter
from rl_core.messages import Batch, Group, StepDone
from rl_core.transport import AsyncChannel

# Chooses the next example when called, so that examples follow the order of admission.
StartGroup = Callable[[int], Awaitable[tuple[Group, list[Failed]]]]


async def run_loop(
    config: Config,
    start_group: StartGroup,
    trainer: AsyncChannel,
    versions: Versions,
    records: Records,
    reporter: Reporter,
) -> None:
    schedule = Schedule(config.groups_per_batch, config.max_steps, config.max_staleness)
    failures = Failures(reporter, config.groups_per_batch * (config.max_staleness + 1))
    inbox: asyncio.Queue[StepDone | tuple[Ticket, Group]] = asyncio.Queue()

    async def collect(ticket: Ticket, running: Awaitable[tuple[Group, list[Failed]]]) -> None:
        started = records.elapsed()
        group, failed = await running
        group.started, group.finished = started, records.elapsed()
        failures.note(group, failed)
        inbox.put_nowait((ticket, group))

    async def listen() -> None:
        for _ in range(config.max_steps):
            inbox.put_nowait(await trainer.receive(StepDone))

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(listen())
        while True:
            version = versions.newest.version
            while batch := schedule.take_batch(version):
                _assign_advantages(batch, reporter)
                await trainer.send(batch)
                records.batch_sent(batch, failures.take_count())
            for ticket in schedule.admit(version):
                tasks.create_task(collect(ticket, start_group(ticket.number)))

            running = schedule.running
            reporter.progress(f"waiting for {running} running groups" if running else f"waiting for step {version + 1}")
            match await inbox.get():
                case StepDone() as done:
                    records.step_done(done)
                    if done.weights.version == config.max_steps:
                        return
                    await versions.load(done.weights)
                case (ticket, group):
                    schedule.finish(ticket, group)
            await versions.drop_unused()


def _assign_advantages(batch: Batch, reporter: Reporter) -> None:
    for group, values in zip(batch.groups, advantages.grpo(batch.groups), strict=True):
        for rollout, advantage in zip(group.rollouts, values, strict=True):
            rollout.advantage = advantage
    if all(group.flat for group in batch.groups):
        rewards = ", ".join(f"{reward:g}" for reward in sorted({g.rollouts[0].reward for g in batch.groups})[:4])
        reporter.warn(
            f"step {batch.step}: every group is flat (its rollouts all got one reward: {rewards}), so this step "
            "teaches nothing. If that lasts, the task is too hard or too easy for the model.",
            topic="flat",
        )
