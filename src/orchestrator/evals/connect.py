"""These functions connect a program that trains nothing to its model: on an inference server, or at an endpoint."""

from orchestrator.evals.runner import GenerateTurn
from orchestrator.generation.sampler import Sampler
from orchestrator.generation.serving import BASE, LoraServing
from orchestrator.generation.weight_sync_check import adapter_has_effect
from orchestrator.startup import Startup, import_transformers
from rl_core.config import Sampling
from rl_core.messages import Weights


def connect_endpoint(startup: Startup, url: str, api_key_var: str, model: str, sampling: Sampling) -> GenerateTurn:
    from orchestrator.generation.openai_endpoint import OpenAIEndpoint  # late: its client is slow to import

    return OpenAIEndpoint(url, api_key_var, model, sampling, startup.images).answer


async def connect_inference_server(startup: Startup) -> Sampler:
    """Waits for the server, and has it load the launch's adapter, if there is one."""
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
    return startup.new_sampler(router, chat).for_eval(weights, startup.config.eval_sampling)
