"""Runs the real orchestrator and workers, between a server and a trainer that take no time and hold no model."""

import asyncio
import random
import subprocess
import sys
import tempfile
import uuid
from contextlib import asynccontextmanager, contextmanager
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
DEFAULT_SETTINGS = {"max_steps": 4, "batch_size": 16, "rollouts_per_example": 4, "eval": {"num_examples": 0}}
# Server and trainer give every token these logprobs, so the weight-sync check passes.
LOGPROB = -1.0
PROBE_LOGPROB = -2.0


def digits(body):
    """Returns the ids of eight random digits, and the end of the turn."""
    characters = random.Random(body["seed"]).choices("0123456789", k=8)
    return [ord(character) - ord("!") for character in characters] + [END]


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
    """Runs the orchestrator to its end. A setting of None removes a default one.

    `reply` gives the sampled ids for a request's body. `resume` is the step of a checkpoint.
    """
    settings = {key: value for key, value in (DEFAULT_SETTINGS | settings).items() if value is not None}
    config = Config(model=str(model), output_dir=str(folder / "run"), **settings)
    server = InstantServer(reply)
    with tempfile.TemporaryDirectory() as sockets, _reopen(config, resume) if resume else claim(config) as run:
        address = f"{sockets}/inference"
        launch = Launch(
            run_dir=str(run.path),
            model_dir=str(model),
            socket_dir=sockets,
            servers={"inference": address},
            inference_device="cpu",
            trainer_device="cpu",
            dtype="float32",
            sizes=Sizes(),
            dry_run=dry_run,
            step=resume,
        )
        launch.save()
        async with server.listening(address):
            status = await _run_with_trainer(launch, on_step)
    said = "\n".join(event["text"] for event in rows(run.events) if event["kind"] != "status")
    return Result(status, run.path, said, server.requests)


async def _run_with_trainer(launch, on_step):
    """Returns the orchestrator's exit status."""
    with launch.folder.log("orchestrator").open("wb") as log:
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "orchestrator", launch.file, stdout=log, stderr=subprocess.STDOUT
        )
    trainer = asyncio.create_task(InstantTrainer(launch, lambda step: on_step(step, process)).run())
    try:
        return await process.wait()
    finally:
        if process.returncode is None:
            process.terminate()
        trainer.cancel()


@contextmanager
def _reopen(config, step):
    run = RunFolder(config.output_dir)
    release_weights(run, [])
    rewind(run, step)
    run.lay_out(config)
    yield run


class InstantServer:
    """Answers vLLM's routes, and samples whatever `reply` says."""

    def __init__(self, reply):
        self.requests = 0
        self._reply = reply
        self._adapters = set()

    @asynccontextmanager
    async def listening(self, address):
        app = web.Application()
        app.add_routes([web.post("/v1/completions", self._complete), web.route("*", "/{other:.*}", self._manage)])
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.UnixSite(runner, address, backlog=2048).start()
        try:
            yield
        finally:
            await runner.cleanup()

    async def _complete(self, request):
        self.requests += 1
        body = msgspec.json.decode(await request.read())
        assert body["model"] in self._adapters
        is_weight_sync_check = body["ignore_eos"]
        ids = digits(body) if is_weight_sync_check else self._reply(body)
        ids = ids[: body["max_tokens"]]
        logprob = PROBE_LOGPROB if "probe" in body["model"] else LOGPROB
        choice = {
            "token_ids": ids,
            "logprobs": {"token_logprobs": [logprob] * len(ids)},
            "finish_reason": "stop" if ids[-1] == END else "length",
        }
        return web.Response(body=msgspec.json.encode({"choices": [choice]}))

    async def _manage(self, request):
        """Loads and unloads adapters, and answers every route with the list of models."""
        if request.method == "POST":
            name = (await request.json())["lora_name"]
            if "unload" in request.path:
                self._adapters.discard(name)
            else:
                self._adapters.add(name)
        return web.json_response({"data": [{"id": name} for name in ["base", *self._adapters]]})


class InstantTrainer:
    """Follows the trainer's side of the protocol, and writes empty adapters."""

    def __init__(self, launch, on_step):
        self._launch = launch
        self._on_step = on_step

    async def run(self):
        context = zmq.asyncio.Context.instance()
        with context.socket(zmq.DEALER) as requests, context.socket(zmq.DEALER) as steps:
            requests.linger = steps.linger = 1000
            steps.connect(self._launch.address("steps"))
            requests.connect(self._launch.address("trainer"))
            await self._pass_weight_sync_check(requests)
            await self._train(requests, steps)

    async def _pass_weight_sync_check(self, requests):
        step = self._launch.step
        await requests.send(encode(Ready(self._publish(step), self._publish(step, "probe"))))
        samples = decode(await requests.recv(), ProbeSamples)
        tokens = sum(len(turn.sampled_ids) for turn in samples.turns)
        await requests.send(encode(ProbeScores([LOGPROB] * tokens, [PROBE_LOGPROB] * tokens)))

    async def _train(self, requests, steps):
        step = saved_step = self._launch.step
        while True:
            batch = decode(await requests.recv(), TrainBatch | Finish)
            if isinstance(batch, Finish):
                break
            step = batch.step
            await steps.send(encode(StepDone(self._publish(step), {"entropy": 1.0, "time/trainer_waited": 1e3})))
            if batch.checkpoint:
                await self._save(step, steps)
                saved_step = step
            self._on_step(step)
        if saved_step < step:
            await self._save(step, steps)
        await steps.send(encode(Finish()))

    def _publish(self, version, label="policy"):
        name = f"{label}-{version}-{uuid.uuid4().hex}"
        _write_empty_adapter(self._launch.folder.weights / name)
        return Weights(name, version)

    async def _save(self, step, steps):
        _write_empty_adapter(files.partial(self._launch.folder.checkpoint(step)))
        await steps.send(encode(Saved(step)))


def _write_empty_adapter(folder):
    folder.mkdir()
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (folder / name).touch()
