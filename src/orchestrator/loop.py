"""The orchestrator's loop.

It waits for one of two things. A finished group may complete a batch, which releases the trainer.
A finished step brings a new version, which lets more groups start.
"""

import asyncio
from collections.abc import Awaitable

from orchestrator.advantage_source import Assign
from orchestrator.evals import Evals
from orchestrator.groups import Groups
from orchestrator.health import Health
from orchestrator.records import Records
from orchestrator.schedule import Schedule, Ticket
from orchestrator.versions import Versions
from rl_core.events import Reporter
from rl_core.messages import Group, StepDone
from rl_core.transport import AsyncChannel


async def run_loop(
    schedule: Schedule,
    groups: Groups,
    assign_advantages: Assign,
    trainer: AsyncChannel,
    steps: AsyncChannel,
    versions: Versions,
    evals: Evals,
    health: Health,
    records: Records,
    reporter: Reporter,
) -> None:
    inbox: asyncio.Queue[StepDone | tuple[Ticket, Group | None]] = asyncio.Queue()
    running: dict[Ticket, asyncio.Task[None]] = {}

    async def collect(ticket: Ticket, group: Awaitable[Group | None]) -> None:
        inbox.put_nowait((ticket, await group))

    async def listen() -> None:
        while True:
            inbox.put_nowait(await steps.receive(StepDone))

    async with asyncio.TaskGroup() as tasks:
        listening = tasks.create_task(listen())
        await evals.start(tasks)
        while (version := versions.newest.version) < schedule.last_step:
            while batch := schedule.take_batch(version):
                assign_advantages(batch.groups)
                await trainer.send(batch)
                replaced, failed = groups.take_left_out()
                records.batch_sent(batch, replaced, len(failed))
                health.note_batch(batch, failed)
                if health.without_signal or evals.stopped_improving:
                    schedule.end()
            for ticket in schedule.admit(version):
                running[ticket] = tasks.create_task(collect(ticket, groups.start(ticket.number)))

            records.note_sampling(bool(running))
            reporter.progress(f"waiting for {groups.awaited() or f'step {version + 1}'}")
            match await inbox.get():
                case StepDone() as done:
                    health.note_step(await records.step_done(done))
                    await versions.load(done.weights)
                    await evals.start(tasks, last=done.weights.version == schedule.last_step)
                case (ticket, group):
                    del running[ticket]
                    schedule.finish(ticket, group)
            await versions.drop_unused()
        for task in (listening, *running.values()):  # groups are left over only when the run ends early
            task.cancel()
