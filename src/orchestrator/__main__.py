"""The orchestrator's start-up: environments, the trainer's first weights, and the proof. Then `loop.py` runs."""

import asyncio
from contextlib import AsyncExitStack, suppress

from orchestrator import proof
from orchestrator.advantage_source import load_advantage
from orchestrator.chat import Chat, import_transformers_without_torch
from orchestrator.checkpoints import Checkpoints
from orchestrator.evals import Evals
from orchestrator.evaluation import Evaluator
from orchestrator.groups import Groups
from orchestrator.health import Health
from orchestrator.ledger import Ledger
from orchestrator.loop import run_loop
from orchestrator.records import Records
from orchestrator.sampler import Sampler
from orchestrator.schedule import Schedule
from orchestrator.signals import Signals
from orchestrator.tracking import Tracker
from orchestrator.versions import Versions
from orchestrator.workers import start_workers
from rl_core import files
from rl_core.client import InferenceClient
from rl_core.config import Config
from rl_core.errors import Stopped
from rl_core.events import Reporter
from rl_core.messages import Finish, Ready
from rl_core.service import Launch, run_service
from rl_core.transport import AsyncChannel


async def orchestrate(config: Config, launch: Launch, reporter: Reporter) -> None:
    signals, folder = Signals(), launch.folder
    async with AsyncExitStack() as stack:
        trainer, steps = AsyncChannel(launch.address("trainer")), AsyncChannel(launch.address("steps"))
        chat = Chat(launch.model_dir, config.trust_remote_code)
        if config.sampling.enable_thinking is not None and not chat.has_thinking_switch:
            reporter.warn("sampling.enable_thinking has no effect: this model's chat template has no such switch.")
        tracker = Tracker(config.wandb, config, folder, reporter) if config.wandb and not launch.dry_run else None
        if tracker:
            stack.push(lambda kind, *_: tracker.finish(failed=kind is not None))
            reporter.stage(f"logging to W&B: {tracker.location}")
        client = await stack.enter_async_context(InferenceClient(launch.inference_address))
        versions = Versions(client, folder.weights)
        stack.push_async_callback(versions.unload_all)
        workers = await stack.enter_async_context(start_workers(config, config.env, launch, reporter))
        ready = await load_first_version(client, trainer, versions, chat, reporter)
        advantage = load_advantage(config.advantage.name or ready.advantage, config.advantage.args, launch, reporter)

        sampler = Sampler(client, versions, chat, reporter, config.sampling, config.max_seq_len, config.seed)
        evaluator = Evaluator(folder, config.seed, reporter, tracker)
        repeatable = config.max_staleness == 0 and launch.inference_device == "cpu" and not config.inference.url
        evals = Evals(config, workers, sampler, versions, evaluator, alone=repeatable)
        if launch.dry_run:
            await evals.dry_run()
            await trainer.send(Finish())
            await steps.receive(Finish)
            return
        if not launch.step:
            await evals.baseline()

        ranges = {each.label: each.loaded.result().reward_range for each in workers.training}
        health = Health(config.max_flat_steps, ranges, reporter)
        health.recall(files.read_rows(folder.metrics))
        records = Records(folder, tracker, filtered=bool(config.buffer and config.buffer.filters))
        groups = Groups(config, workers.training, sampler, records.elapsed, reporter, together=repeatable)
        checkpoints = Checkpoints(config, launch, groups, evals)
        if launch.step:
            await checkpoints.restore()
        schedule = Schedule(config.groups_per_batch, config.max_steps, config.max_staleness, launch.step)
        ledger = Ledger(trainer, steps, records, checkpoints, evals, health, reporter)
        async with ledger.open(signals):
            await run_loop(schedule, groups, advantage, ledger, versions, evals, health, records, reporter)
        checkpoints.complete()

        if health.without_signal:
            raise Stopped(health.diagnosis())
        if schedule.last_step < config.max_steps:
            reporter.stage(f"stopped early at step {schedule.last_step}: the evals stopped improving (eval.patience)")


async def load_first_version(
    client: InferenceClient, trainer: AsyncChannel, versions: Versions, chat: Chat, reporter: Reporter
) -> Ready:
    reporter.status("waiting for the inference server to start")
    await client.wait_until_healthy()
    reporter.stage("inference ready")
    reporter.status("waiting for the trainer's first weights")
    ready = await trainer.receive(Ready)
    reporter.status("proving the weight path")
    await versions.load(ready.probe)
    await versions.load(ready.weights)
    agreement = await proof.prove(client, versions, trainer, ready, chat.text_ids(proof.PROMPT))
    await versions.drop_unused()
    reporter.stage(
        f"weight path proved: a probe adapter moves logprobs by {agreement.effect:.2g}, "
        f"and server and trainer agree to {agreement.error:.1g}"
    )
    return ready


def main(config: Config, launch: Launch, reporter: Reporter) -> None:
    import_transformers_without_torch()
    with suppress(asyncio.CancelledError):  # it was told to end
        asyncio.run(orchestrate(config, launch, reporter))


if __name__ == "__main__":
    run_service("orchestrator", main)
