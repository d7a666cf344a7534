"""The orchestrator's loop.

It waits for one of two things. A finished group may complete a batch, which releases the trainer.
A finished step brings a new version, which lets more groups start.
"""

import asyncio
from collections.abc import Awaitable

from orchestrator.algorithm.assign import Assign
from orchestrator.evals.periodic import PeriodicEvals
from orchestrator.generation.versions import Versions
from orchestrator.metrics.health import HealthMonitor
from orchestrator.metrics.records import MetricsWriter
from orchestrator.rollouts.groups import GroupCollector
from orchestrator.schedule import Schedule, Ticket
from orchestrator.trainer_client import TrainerClient
from rl_core.events import Reporter
from rl_core.messages import Group, Weights

STATUS_SECONDS = 1


async def run_loop(
    schedule: Schedule,
    groups: GroupCollector,
    assign_advantages: Assign,
    ledger: TrainerClient,
    versions: Versions,
    evals: PeriodicEvals,
    health: HealthMonitor,
    records: MetricsWriter,
    reporter: Reporter,
) -> None:
    inbox: asyncio.Queue[Weights | tuple[Ticket, Group | None]] = asyncio.Queue()
    running: dict[Ticket, asyncio.Task[None]] = {}

    async def collect(ticket: Ticket, group: Awaitable[Group | None]) -> None:
        inbox.put_nowait((ticket, await group))

    async def listen() -> None:
        while True:
            inbox.put_nowait(await ledger.published.get())

    async def report() -> None:
        said = ""
        while True:
            if said != (said := groups.awaited() or f"version {versions.newest.version + 1} from the trainer"):
                reporter.status(f"waiting for {said}")
            await asyncio.sleep(STATUS_SECONDS)

    async with asyncio.TaskGroup() as tasks:
        helpers = [tasks.create_task(listen()), tasks.create_task(report())]
        await evals.start(tasks)
        while (version := versions.newest.version) < schedule.last_step:
            while batch := schedule.take_batch(version):
                assign_advantages(batch.groups)
                replaced, failed = groups.close_batch(batch)
                records.batch_sent(batch, replaced, len(failed))
                await ledger.send(batch)
                health.note_batch(batch, failed)
                if health.without_signal or evals.stopped_improving:
                    schedule.end()
            tickets = schedule.admit(version)
            for ticket, played in zip(tickets, groups.start(len(tickets)), strict=True):
                running[ticket] = tasks.create_task(collect(ticket, played))

            records.note_sampling(bool(running))
            match await inbox.get():
                case Weights() as weights:
                    versions.add(weights)
                    await evals.start(tasks, last=weights.version == schedule.last_step)
                case (ticket, group):
                    del running[ticket]
                    schedule.finish(ticket, group)
            await versions.drop_unused()
        for task in (*helpers, *running.values()):  # groups are left over only when the run ends early
            task.cancel()
