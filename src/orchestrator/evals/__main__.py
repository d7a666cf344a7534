"""This program is the orchestrator of `rl eval`. It evaluates one model, adapter or endpoint, and trains nothing."""

import asyncio
import signal
from contextlib import AsyncExitStack

from orchestrator.evals.plan import eval_plans
from orchestrator.evals.runner import Evaluator, GenerateTurn
from orchestrator.generation.serving import BASE, LoraServing
from orchestrator.generation.weight_sync_check import adapter_has_effect
from orchestrator.startup import Startup, import_transformers
from rl_core.config import Config
from rl_core.events import Reporter
from rl_core.images.store import ImageStore
from rl_core.launch import EvalTask, Launch
from rl_core.messages import Weights
from rl_core.service import run_service
from rl_core.stacks import print_stacks_on_request


async def evaluate(config: Config, launch: Launch, reporter: Reporter) -> None:
    # There is nothing to save, so SIGTERM ends it as SIGINT does.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, signal.raise_signal, signal.SIGINT)
    print_stacks_on_request()
    async with AsyncExitStack() as stack:
        startup = Startup(config, launch, reporter, stack)
        environments = await startup.start_environments(training=[])
        if launch.eval_task.endpoint:
            generate_turn = connect_endpoint(config, launch.eval_task, startup.images)
        else:
            generate_turn = await connect_inference_server(startup)

        evaluator = Evaluator(launch.folder, config.seed, reporter)
        for plan in eval_plans(environments):
            plan.announce(reporter)
            report = await evaluator.run(plan, generate_turn, config.eval_sampling, step=0)
            reporter.stage(f'"{report.env}": {report.figures()}\n{report.diagnosis()}')


def connect_endpoint(config: Config, task: EvalTask, images: ImageStore) -> GenerateTurn:
    from orchestrator.generation.openai_endpoint import OpenAIEndpoint  # late: its client is slow to import

    return OpenAIEndpoint(task.endpoint, task.api_key_var, config.model, config.eval_sampling, images).answer


async def connect_inference_server(startup: Startup) -> GenerateTurn:
    """Waits for the server, and has it load the adapter that is to be evaluated, if there is one."""
    import_transformers(startup.launch)
    chat = startup.load_chat_template()
    router = await startup.connect_router(LoraServing())
    await router.wait_until_up()

    weights = BASE
    if startup.launch.eval_task.adapter:
        weights = Weights(startup.launch.eval_task.adapter, 0)
        router.load_weights(weights)
        if not await adapter_has_effect(router, chat, weights):
            text = "the adapter changes nothing: it is untrained, or the server ignores its layers."
            startup.reporter.write("caveat", text)
    return startup.new_sampler(router, chat).for_eval(weights, startup.config.eval_sampling).answer


def main(config: Config, launch: Launch, reporter: Reporter) -> None:
    asyncio.run(evaluate(config, launch, reporter))


if __name__ == "__main__":
    run_service("orchestrator", main)
