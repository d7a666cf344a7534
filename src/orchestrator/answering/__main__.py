"""This program serves one model over HTTP until it is stopped."""

import asyncio
from dataclasses import replace

from aiohttp import web

from orchestrator.answering.access import guard
from orchestrator.answering.chat_route import ChatRoute
from orchestrator.answering.openai_routes import OpenAIRoutes
from orchestrator.evals.connect import connect_inference_server
from orchestrator.evals.sampling import choose_eval_sampling
from orchestrator.generation.serving import BASE
from orchestrator.startup import Startup, without_trainer
from rl_core.errors import InputError
from rl_core.run.tasks import ServeTask, read_task
from rl_core.service import run_service

BASE_NAME = "base"
MAX_REQUEST_BYTES = 64 * 2**20
IDLE_REPORT_SECONDS = 5  # without reports, the watchdog would take an idle server for a stalled one


async def serve(startup: Startup) -> None:
    config, launch = startup.config, startup.launch
    task = read_task(launch.folder, ServeTask)
    environments = await startup.start_environments(training=config.env if task.socket else [])
    sampler = await connect_inference_server(startup)
    samplers = {task.model_name: sampler}
    if launch.eval_task.adapter:
        samplers.setdefault(BASE_NAME, replace(sampler, weights=BASE))

    app = web.Application(middlewares=[guard(task.api_key_var)], client_max_size=MAX_REQUEST_BYTES)
    app.add_routes(OpenAIRoutes(samplers, startup.images).routes())
    if task.socket:
        as_in_evals = choose_eval_sampling(config, launch.model_dir, sampler.chat.has_reasoning, earlier_evals=[])
        sampling = as_in_evals if task.is_greedy else config.sampling
        app.add_routes(ChatRoute(samplers, sampling, next(iter(environments.training), None)).routes())
    address = await _listen(app, task, startup)
    startup.reporter.stage(f"serving at {address}, as {' and '.join(map(repr, samplers))}. Ctrl-C ends it.")
    while True:
        startup.reporter.status(f"serving at {address}")
        await asyncio.sleep(max(IDLE_REPORT_SECONDS, config.stall_timeout / 60))


async def _listen(app: web.Application, task: ServeTask, startup: Startup) -> str:
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    startup.stack.push_async_callback(runner.cleanup)
    if task.socket:
        await web.UnixSite(runner, task.socket).start()
        return task.socket
    try:
        await web.TCPSite(runner, "127.0.0.1", task.port).start()
    except OSError as error:
        raise InputError(f"cannot listen on port {task.port}: {error.strerror}. Choose another --port.") from None
    _, port = runner.addresses[0]
    return f"http://127.0.0.1:{port}/v1"


if __name__ == "__main__":
    run_service("orchestrator", without_trainer(serve))
