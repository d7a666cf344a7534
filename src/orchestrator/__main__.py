"""The orchestrator's start-up: environments, the trainer's first weights, and the proof. Then `loop.py` runs."""

import asyncio
import signal
from collections.abc import Awaitable
from contextlib import AsyncExitStack

from orchestrator import proof
from orchestrator.chat import Chat, import_transformers_without_torch
from orchestrator.environments import Environment
from orchestrator.examples import example_stream
from orchestrator.loop import run_loop
from orchestrator.records import Records
from orchestrator.sampler import Sampler
from orchestrator.tracking import Tracker
from orchestrator.versions import Versions
from orchestrator.worker.protocol import Failed
from rl_core.client import InferenceClient
from rl_core.config import Config
from rl_core.events import Reporter
from rl_core.messages import Group, Ready
from rl_core.service import Launch, run_service
from rl_core.transport import AsyncChannel


async def orchestrate(config: Config, launch: Launch, reporter: Reporter) -> None:
    # Ending as on Ctrl-C lets us unload our adapters and close the W&B run.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, signal.raise_signal, signal.SIGINT)
    async with AsyncExitStack() as stack:
        reporter.status("loading the environments")
        trainer = AsyncChannel(launch.address("trainer"), bind=True)
        environments = [Environment(index, env.label, launch) for index, env in enumerate(config.env)]
        for environment in environments:
            stack.callback(environment.close)
        chat = Chat(launch.model_dir, config.sampling.enable_thinking)
        if chat.ignores_thinking_switch:
            reporter.warn("sampling.enable_thinking has no effect: this model's chat template has no such switch.")
        tracker = Tracker(config.wandb, config, launch.folder) if config.wandb else None
        if tracker:
            stack.push(lambda kind, *_: tracker.finish(failed=kind is not None))
            reporter.stage(f"logging to W&B: {tracker.location}")
        client = await stack.enter_async_context(InferenceClient(launch.inference_address))
        versions = Versions(client, launch.folder.weights)
        stack.push_async_callback(versions.unload_all)
        sampler = Sampler(client, versions, chat, reporter, config.sampling, config.max_seq_len, config.seed)

        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        for environment in environments:
            stack.callback(tasks.create_task(environment.serve(sampler.answer)).cancel)
        sizes = [await environment.examples for environment in environments]
        for environment, size in zip(environments, sizes, strict=True):
            reporter.stage(f'env "{environment.label}" ready: {size:,} examples')
        await load_first_version(client, trainer, versions, chat, reporter)

        examples = example_stream(sizes, [env.weight for env in config.env], config.seed)

        def start_group(number: int) -> Awaitable[tuple[Group, list[Failed]]]:
            env, row = next(examples)
            return environments[env].run_group(number, row, config.rollouts_per_example)

        await run_loop(config, start_group, trainer, versions, Records(launch.folder, tracker), reporter)


async def load_first_version(
    client: InferenceClient, trainer: AsyncChannel, versions: Versions, chat: Chat, reporter: Reporter
) -> None:
    reporter.status("waiting for the inference server to start")
    await client.wait_until_healthy()
    reporter.stage("inference ready")
    reporter.status("waiting for the trainer's first weights")
    ready = await trainer.receive(Ready)
    reporter.status("proving the weight path")
    await versions.load(ready.probe)
    await versions.load(ready.weights)
    agreement = await proof.prove(client, trainer, ready, chat.text_ids(proof.PROMPT))
    await versions.drop_unused()
    reporter.stage(
        f"weight path proved: a probe adapter moves logprobs by {agreement.effect:.2g}, "
        f"and server and trainer agree to {agreement.error:.1g}"
    )


def main(config: Config, launch: Launch, reporter: Reporter) -> None:
    import_transformers_without_torch()
    asyncio.run(orchestrate(config, launch, reporter))


if __name__ == "__main__":
    run_service("orchestrator", main)
