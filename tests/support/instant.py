"""The real orchestrator and workers, between a server and a trainer that take no time and hold no model."""

import asyncio
import random
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import zmq.asyncio
from aiohttp import web

from rl.supervision.rewind import release_weights, rewind
from rl_core import files
from rl_core.config import Config
from rl_core.launch import Launch
from rl_core.messages import Finish, ProbeSamples, ProbeScores, Ready, Saved, StepDone, TrainBatch, Weights
from rl_core.network.transport import decode, encode
from rl_core.run.folder import RunFolder, claim
from rl_core.sizes import Sizes
from support.runs import rows

END = 257  # of rl_checks.models' tokenizer, whose first 94 ids are the printable characters from "!"


def digits(body):
    """Eight random digits."""
    return [ord(each) - ord("!") for each in random.Random(body["seed"]).choices("0123456789", k=8)] + [END]


@dataclass
class Result:
    status: int
    folder: Path
    said: str  # all that the user would see
    requests: int

    def rows(self, name):
        return rows(self.folder / name)


async def orchestrate(
    folder, model, reply=digits, on_step=lambda step, process: None, dry_run=False, resume=0, **settings
):
    """`reply` gives the sampled ids for a request's body. `resume` is the step of a checkpoint."""
    defaults = {"max_steps": 4, "batch_size": 16, "rollouts_per_example": 4, "eval": {"num_examples": 0}}
    settings = {key: value for key, value in (defaults | settings).items() if value is not None}
    config = Config(model=str(model), output_dir=str(folder / "run"), **settings)
    loaded, requests = set(), 0

    async def complete(request):
        nonlocal requests
        requests, body = requests + 1, msgspec.json.decode(await request.read())
        assert body["model"] in loaded
        ids = (digits if body["ignore_eos"] else reply)(body)[: body["max_tokens"]]
        logprobs = {"token_logprobs": [-2.0 if "probe" in body["model"] else -1.0] * len(ids)}
        choice = {"token_ids": ids, "logprobs": logprobs, "finish_reason": "stop" if ids[-1] == END else "length"}
        return web.Response(body=msgspec.json.encode({"choices": [choice]}))

    async def manage(request):
        if request.method == "POST":
            (loaded.discard if "unload" in request.path else loaded.add)((await request.json())["lora_name"])
        return web.json_response({"data": [{"id": name} for name in ["base", *loaded]]})

    with tempfile.TemporaryDirectory() as sockets, _reopen(config, resume) if resume else claim(config) as run:
        where = str(run.path), str(model), sockets, {"inference": f"{sockets}/inference"}
        launch = Launch(*where, "cpu", "cpu", "float32", Sizes(), dry_run, step=resume)
        launch.save()
        app = web.Application()
        app.add_routes([web.post("/v1/completions", complete), web.route("*", "/{other:.*}", manage)])
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.UnixSite(runner, launch.servers["inference"], backlog=2048).start()
        with run.log("orchestrator").open("wb") as log:
            process = await asyncio.create_subprocess_exec(
                sys.executable, "-m", "orchestrator", launch.file, stdout=log, stderr=subprocess.STDOUT
            )
        trainer = asyncio.create_task(_train(launch, lambda step: on_step(step, process)))
        try:
            status = await process.wait()
        finally:
            if process.returncode is None:
                process.terminate()
            trainer.cancel()
            await runner.cleanup()
    said = "\n".join(event["text"] for event in rows(run.events) if event["kind"] != "status")
    return Result(status, run.path, said, requests)


@contextmanager
def _reopen(config, step):
    run = RunFolder(config.output_dir)
    release_weights(run, [])
    rewind(run, step)
    run.lay_out(config)
    yield run


async def _train(launch, on_step):
    def publish(version, label="policy"):
        name = f"{label}-{version}-{uuid.uuid4().hex}"
        write_adapter(launch.folder.weights / name)
        return Weights(name, version)

    def write_adapter(folder):
        folder.mkdir()
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            (folder / name).touch()

    async def save():
        write_adapter(files.partial(launch.folder.checkpoint(step)))
        await steps.send(encode(Saved(step)))
        return step

    step = saved = launch.step

    context = zmq.asyncio.Context.instance()
    with context.socket(zmq.DEALER) as socket, context.socket(zmq.DEALER) as steps:
        socket.linger = steps.linger = 1000
        steps.connect(launch.address("steps"))
        socket.connect(launch.address("trainer"))
        await socket.send(encode(Ready(publish(step), publish(step, "probe"))))
        tokens = sum(len(turn.sampled_ids) for turn in decode(await socket.recv(), ProbeSamples).turns)
        await socket.send(encode(ProbeScores([-1.0] * tokens, [-2.0] * tokens)))
        while isinstance(batch := decode(await socket.recv(), TrainBatch | Finish), TrainBatch):
            await steps.send(encode(StepDone(publish(batch.step), {"entropy": 1.0})))
            step = batch.step
            saved = await save() if batch.checkpoint else saved
            on_step(step)
        if saved < step:
            await save()
        await steps.send(encode(Finish()))
