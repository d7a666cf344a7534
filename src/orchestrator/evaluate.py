"""The orchestrator of `rl eval`: one model, adapter or endpoint plays each environment, and nothing is trained."""

import asyncio
import signal
from contextlib import AsyncExitStack

from orchestrator import proof
from orchestrator.chat import Chat, import_transformers_without_torch
from orchestrator.evals import planned
from orchestrator.evaluation import Evaluator, Player
from orchestrator.replicas import Replicas
from orchestrator.sampler import Sampler
from orchestrator.versions import BASE, Versions
from orchestrator.worker.stacks import print_stacks_on_request
from orchestrator.workers import start_workers
from rl_core.config import Config
from rl_core.events import Reporter
from rl_core.messages import Weights
from rl_core.service import Launch, run_service


async def evaluate(config: Config, launch: Launch, reporter: Reporter) -> None:
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, signal.raise_signal, signal.SIGINT)
    print_stacks_on_request()
    async with AsyncExitStack() as stack:
        workers = await stack.enter_async_context(start_workers(config, [], launch, reporter))
        if launch.endpoint:
            from orchestrator.endpoint import Endpoint  # late: its client is slow to import

            player: Player = Endpoint(launch.endpoint, launch.api_key_var, config.model, config.eval_sampling).answer
        else:
            player = await _local_player(config, launch, reporter, stack)
        evaluator = Evaluator(launch.folder, config.seed, reporter)
        for _, plan in planned(workers):
            report = await evaluator.run(plan, player, config.eval_sampling, step=0)
            reporter.stage(f'"{report.env}": {report.figures()}\n{report.diagnosis()}')


async def _local_player(config: Config, launch: Launch, reporter: Reporter, stack: AsyncExitStack) -> Player:
    import_transformers_without_torch()
    chat = Chat(launch.model_dir, config.trust_remote_code)
    replicas, weights = Replicas(Versions(launch.folder.weights), reporter), BASE
    await stack.enter_async_context(replicas.connected(launch.find_servers()))
    await replicas.wait_until_up()
    if launch.adapter:
        replicas.versions.add(weights := Weights(launch.adapter, 0))
        prompt = chat.text_ids(proof.PROMPT)
        plain, adapted = [await replicas.sample("proof", each, prompt, proof.SAMPLING, 0) for each in (BASE, weights)]
        if plain.logprobs == adapted.logprobs:
            reporter.write("caveat", "the adapter changes nothing: it is untrained, or the server ignores its layers.")
    sampler = Sampler(replicas, chat, reporter, config.sampling, config.max_seq_len, config.seed)
    return sampler.fixed(weights, config.eval_sampling).answer


if __name__ == "__main__":
    run_service("orchestrator", lambda *arguments: asyncio.run(evaluate(*arguments)))
