"""The orchestrator's start-up: environments, the trainer's first weights, and the proof. Then `loop.py` runs."""

import asyncio
from contextlib import AsyncExitStack, suppress

from orchestrator.algorithm.assign import load_advantage
from orchestrator.checkpoints import RlCheckpointer
from orchestrator.envs.pool import EnvPool, start_workers
from orchestrator.evals.periodic import PeriodicEvals
from orchestrator.evals.runner import Evaluator
from orchestrator.generation import weight_sync_check
from orchestrator.generation.chat_template import ChatTemplate, import_transformers_without_torch
from orchestrator.generation.router import Router
from orchestrator.generation.sampler import Sampler
from orchestrator.generation.versions import Versions
from orchestrator.loop import run_loop
from orchestrator.metrics.health import HealthMonitor
from orchestrator.metrics.records import MetricsWriter
from orchestrator.metrics.wandb_logger import WandbLogger
from orchestrator.rollouts.groups import GroupCollector
from orchestrator.schedule import Schedule
from orchestrator.signals import Signals
from orchestrator.trainer_client import TrainerClient
from rl_core.config import Config
from rl_core.errors import NothingToLearn
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.messages import Finish, Ready, StepDone
from rl_core.network.transport import AsyncChannel
from rl_core.run import fingerprints, history
from rl_core.service import run_service


async def orchestrate(config: Config, launch: Launch, reporter: Reporter) -> None:
    signals, folder = Signals(), launch.folder
    async with AsyncExitStack() as stack:
        trainer, steps = (AsyncChannel(launch.address(name), launch.attempt) for name in ("trainer", "steps"))
        chat = ChatTemplate(launch.model_dir, config.trust_remote_code)
        if config.sampling.enable_thinking is not None and not chat.has_thinking_switch:
            reporter.warn("sampling.enable_thinking has no effect: this model's chat template has no such switch.")
        tracker = WandbLogger.started(config, launch, reporter, stack)
        versions = Versions(folder.weights, whole=not config.lora.enabled)
        replicas = Router(versions, reporter)
        await stack.enter_async_context(replicas.connected(launch.server_finder()))
        workers = await stack.enter_async_context(start_workers(config, config.env, launch, reporter))
        ready = await load_first_version(replicas, trainer, chat, reporter)
        advantage = load_advantage(config.advantage.name or ready.advantage, config.advantage.args, launch, reporter)

        sampler = Sampler(replicas, chat, reporter, config.sampling, config.max_seq_len, config.seed)
        evaluator = Evaluator(folder, config.seed, reporter, tracker)
        on_one_cpu = launch.inference_device == "cpu" and len(launch.servers) == 1 and not config.inference.url
        repeatable = config.max_staleness == 0 and on_one_cpu
        evals = PeriodicEvals(config, workers, sampler, versions, evaluator, launch.model_dir, alone=repeatable)
        if launch.dry_run:
            await evals.dry_run()
            await trainer.send(Finish())
            await steps.receive(Finish)
            return
        changed = check_fingerprints(workers, launch, reporter)
        if not launch.step:
            await evals.baseline()

        ranges = {each.label: each.loaded.result().reward_range for each in workers.training}
        health = HealthMonitor(config.max_flat_steps, ranges, reporter)
        health.recall(history.steps(folder))
        records = MetricsWriter(folder, tracker, filtered=bool(config.buffer and config.buffer.filters))
        groups = GroupCollector(config, workers.training, sampler, records.elapsed, reporter, together=repeatable)
        checkpoints = RlCheckpointer(config, launch, groups, evals)
        if launch.step:
            await checkpoints.restore(changed)
        schedule = Schedule(config.groups_per_batch, config.max_steps, config.max_staleness, launch.step)

        async def record(done: StepDone) -> None:
            health.note_step(await records.step_done(done))
            evals.note(done.weights)

        ledger = TrainerClient(trainer, steps, checkpoints, record, records.drop_untrained, reporter)
        async with ledger.open(signals):
            await run_loop(schedule, groups, advantage, ledger, versions, evals, health, records, reporter)
        checkpoints.complete()

        knows_the_top = all(each.scale.is_certain for each in workers.training)
        if health.without_signal and health.is_solved and knows_the_top:
            reporter.stage(
                f"solved: the model has had high rewards and nothing to learn for {config.max_flat_steps} steps"
            )
        elif health.without_signal:
            raise NothingToLearn(health.diagnosis())
        elif schedule.last_step < config.max_steps:
            reporter.stage(f"stopped early at step {schedule.last_step}: the evals stopped improving (eval.patience)")


def check_fingerprints(workers: EnvPool, launch: Launch, reporter: Reporter) -> list[str]:
    """Says what has changed since the checkpoint. Returns the environments that have other training examples."""
    changed = []
    for environment in dict.fromkeys([*workers.training, *(each.environment for each in workers.evaluated)]):
        label = environment.label if environment in workers.training else f"eval/{environment.label}"
        if keys := fingerprints.record(launch.folder, launch.step, label, environment.loaded.result().fingerprints):
            effect = " Evals from now on are not compared with those before." if keys != ["train"] else ""
            text = f'env "{environment.label}": its {fingerprints.in_words(keys)} changed after step {launch.step}.'
            reporter.write("caveat", text + effect)
            changed += [label] if "train" in keys else []
    return changed


async def load_first_version(replicas: Router, trainer: AsyncChannel, chat: ChatTemplate, reporter: Reporter) -> Ready:
    count = await replicas.wait_until_up()
    reporter.stage("inference ready" + f": {count} replicas" * (count > 1))
    reporter.status("waiting for the trainer's first weights")
    ready = await trainer.receive(Ready)
    reporter.status("proving the weight path")
    agreement = await weight_sync_check.prove(replicas, trainer, ready, chat.text_ids(weight_sync_check.PROMPT))
    await replicas.versions.drop_unused()
    reporter.stage(
        f"weight path proved: a probe moves logprobs by {agreement.effect:.2g}, "
        f"and server and trainer agree to {agreement.error:.1g}"
    )
    return ready


def main(config: Config, launch: Launch, reporter: Reporter) -> None:
    import_transformers_without_torch()
    with suppress(asyncio.CancelledError):  # it was told to end
        asyncio.run(orchestrate(config, launch, reporter))


if __name__ == "__main__":
    run_service("orchestrator", main)
