"""Runs one training job on this machine, from a config to `final/`."""

import asyncio
import os
import shutil
import signal
from pathlib import Path

import msgspec

from rl.console import View
from rl.devices import find_machine
from rl.models import Model, billions_in_name, fetch_model
from rl.placement import Placement, place, usable_gpus
from rl.preflight import check_inference
from rl.processes import Processes
from rl.services import services
from rl.supervisor import Supervisor
from rl_core.client import InferenceClient
from rl_core.config import Config
from rl_core.errors import RunError
from rl_core.run_folder import RunFolder, claim
from rl_core.service import Launch


def launch(config: Config) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # a shell starts background jobs, and so theirs, deaf to SIGINT
        signal.signal(number, signal.default_int_handler)
    if config.output_dir:
        RunFolder(Path(config.output_dir).expanduser()).check_free()  # before a long download
    machine = find_machine()
    usable_gpus(config, machine, billions_in_name(config.model))
    view = View(config.max_steps)
    view.say(f"getting {config.model}")
    model = fetch_model(config.model, config.max_seq_len)
    placement = place(config, machine, model)
    check_inference(config, placement)
    view.say(placement.describe())

    with claim(config) as folder:
        view.say(f"run folder: {_shown(folder.path)}")
        try:
            with Processes() as processes, view:
                _run(config, folder, model, placement, processes, view)
        except KeyboardInterrupt:
            raise RunError(f"interrupted. {_what_remains(folder)}") from None
        except RunError as error:
            raise RunError(f"{error}\n{_what_remains(folder)}".strip()) from None
        shutil.rmtree(folder.weights)
        folder.weights.mkdir()
        view.summarise()
        view.say(f"adapter: {_shown(folder.final)}")


def _run(
    config: Config, folder: RunFolder, model: Model, placement: Placement, processes: Processes, view: View
) -> None:
    launch = Launch(
        run_dir=str(folder.path),
        model_dir=str(model.folder),
        socket_dir=processes.socket_dir,
        inference_address=config.inference.url or os.path.join(processes.socket_dir, "inference"),
        inference_device=placement.inference_device,
        trainer_device="cuda" if placement.trainer_gpus else "cpu",
        dtype=placement.dtype,
        inference_bytes=placement.inference_bytes,
    )
    launch.file.write_bytes(msgspec.json.encode(launch))
    supervisor = Supervisor(processes, folder, view, config.stall_timeout)
    planned = services(config, launch, placement, model)
    view.say("starting the services")
    for name in ("orchestrator", "inference", "trainer"):
        if name == "trainer" and placement.shares_a_gpu:
            # vLLM measures the GPU's memory as it starts, and aborts if a neighbour's use changes meanwhile.
            supervisor.wait_until(lambda: asyncio.run(_is_healthy(launch.inference_address)))
        if service := planned.get(name):
            processes.start(name, service.command, service.variables, folder.log(name))
    supervisor.wait_until(lambda: all(processes.running[name].poll() == 0 for name in ("orchestrator", "trainer")))


async def _is_healthy(address: str) -> bool:
    async with InferenceClient(address) as client:
        return await client.is_healthy()


def _what_remains(folder: RunFolder) -> str:
    versions = {int(path.name.split("-")[1]): path for path in folder.weights.glob("policy-*")}
    step = max(versions, default=0)
    return f"The adapter after step {step} is in {_shown(versions[step])}" if step else ""


def _shown(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
