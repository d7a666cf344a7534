"""The orchestrator of `rl eval`: one model, adapter or endpoint plays each environment, and nothing is trained."""

import asyncio
import signal
from contextlib import AsyncExitStack

from orchestrator.envs.pool import start_workers
from orchestrator.evals.periodic import planned
from orchestrator.evals.runner import Evaluator, GenerateTurn
from orchestrator.generation import weight_sync_check
from orchestrator.generation.chat_template import ChatTemplate, import_transformers_without_torch
from orchestrator.generation.router import Router
from orchestrator.generation.sampler import Sampler
from orchestrator.generation.versions import BASE, Versions
from rl_core.config import Config
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.messages import Weights
from rl_core.service import run_service
from rl_core.stacks import print_stacks_on_request


async def evaluate(config: Config, launch: Launch, reporter: Reporter) -> None:
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, signal.raise_signal, signal.SIGINT)
    print_stacks_on_request()
    async with AsyncExitStack() as stack:
        workers = await stack.enter_async_context(start_workers(config, [], launch, reporter))
        if launch.eval_task.endpoint:
            from orchestrator.generation.openai_endpoint import OpenAIEndpoint  # late: its client is slow to import

            player: GenerateTurn = OpenAIEndpoint(
                launch.eval_task.endpoint, launch.eval_task.api_key_var, config.model, config.eval_sampling
            ).answer
        else:
            player = await _local_player(config, launch, reporter, stack)
        evaluator = Evaluator(launch.folder, config.seed, reporter)
        for _, plan in planned(workers):
            report = await evaluator.run(plan, player, config.eval_sampling, step=0)
            reporter.stage(f'"{report.env}": {report.figures()}\n{report.diagnosis()}')


async def _local_player(config: Config, launch: Launch, reporter: Reporter, stack: AsyncExitStack) -> GenerateTurn:
    import_transformers_without_torch()
    chat = ChatTemplate(launch.model_dir, config.trust_remote_code)
    replicas, weights = Router(Versions(launch.folder.weights), reporter), BASE
    await stack.enter_async_context(replicas.connected(launch.server_finder()))
    await replicas.wait_until_up()
    if launch.eval_task.adapter:
        replicas.versions.add(weights := Weights(launch.eval_task.adapter, 0))
        prompt = chat.text_ids(weight_sync_check.PROMPT)
        plain, adapted = [
            await replicas.sample("proof", each, prompt, weight_sync_check.SAMPLING, 0) for each in (BASE, weights)
        ]
        if plain.logprobs == adapted.logprobs:
            reporter.write("caveat", "the adapter changes nothing: it is untrained, or the server ignores its layers.")
    sampler = Sampler(replicas, chat, reporter, config.sampling, config.max_seq_len, config.seed)
    return sampler.fixed(weights, config.eval_sampling).answer


if __name__ == "__main__":
    run_service("orchestrator", lambda *arguments: asyncio.run(evaluate(*arguments)))
