"""Runs one training job on this machine, from a config to `final/`."""

import asyncio
import os
import shutil
import signal
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from rl.adapters import starting_adapter
from rl.console import View
from rl.devices import find_machine
from rl.models import Model, billions_in_name, describe_model, fetch_model
from rl.placement import Placement, place, usable_gpus
from rl.preflight import check_inference, check_interpreters
from rl.processes import Processes
from rl.services import services
from rl.supervisor import Supervisor
from rl_core.client import InferenceClient
from rl_core.config import Config
from rl_core.errors import InputError, RunError
from rl_core.run_folder import RunFolder, claim
from rl_core.service import Launch


def launch(config: Config, dry_run: bool = False) -> None:
    view = View(config.max_steps)
    if config.output_dir:
        try:
            RunFolder(Path(config.output_dir).expanduser()).check_free()  # before a long download
        except InputError as error:
            if not dry_run:
                raise
            view.say(f"warning: {error}", "yellow")
    machine = find_machine()
    if machine.trouble and config.device != "cpu":
        view.say(f"warning: {machine.trouble}", "yellow")
    usable_gpus(config, machine, billions_in_name(config.model))
    check_interpreters(config)
    view.say(f"getting {config.model}")
    placement = place(config, machine, describe_model(config.model, config.max_seq_len))
    announce(placement, view)  # before a long download
    model = fetch_model(config.model, config.max_seq_len)
    check_inference(config, placement)
    start_from = starting_adapter(config)

    with claim(
        config.model_copy(update={"output_dir": tempfile.mkdtemp(prefix="tercet-dry-run-")}) if dry_run else config
    ) as folder:
        view.say(f"run folder: {shown(folder.path)}")
        try:
            run_services(config, folder, model, placement, view, dry_run=dry_run, start_from=start_from)
        except KeyboardInterrupt:
            raise RunError(f"interrupted. {_what_remains(folder)}") from None
        except RunError as error:
            raise type(error)(f"{error}\n{_what_remains(folder)}".strip()) from None
        view.summarise()
        view.say(
            f"nothing was trained. The rollouts are in {folder.eval_rollouts}"
            if dry_run
            else f"adapter: {shown(folder.final)}"
        )


def announce(placement: Placement, view: View) -> None:
    """Without a GPU a shortage is a warning: the estimates assume the longest rollouts, and memory may be swapped."""
    if placement.shortage and (placement.trainer_gpus or placement.inference_gpus):
        raise InputError(placement.shortage)
    view.say(placement.describe())
    if placement.shortage:
        view.say(f"warning: {placement.shortage}", "yellow")


def run_services(config: Config, folder: RunFolder, model: Model, placement: Placement, view: View, **job: Any) -> None:
    """Returns when the orchestrator and any trainer have ended well. `job` holds further fields of the Launch."""
    for number in (signal.SIGINT, signal.SIGTERM):  # a shell starts background jobs, and so theirs, deaf to SIGINT
        signal.signal(number, signal.default_int_handler)
    with Processes() as processes, view:
        launch = Launch(
            run_dir=str(folder.path),
            model_dir=str(model.folder),
            socket_dir=processes.socket_dir,
            inference_address=config.inference.url or os.path.join(processes.socket_dir, "inference"),
            inference_device=placement.inference_device,
            trainer_device="cuda" if placement.trainer_gpus else "cpu",
            dtype=placement.dtype,
            sizes=placement.sizes,
            **job,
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
        supervisor.wait_until(
            lambda: all(processes.running[name].poll() == 0 for name in planned.keys() - {"inference"})
        )
    shutil.rmtree(folder.weights)
    folder.weights.mkdir()


async def _is_healthy(address: str) -> bool:
    async with InferenceClient(address) as client:
        return await client.is_healthy()


def _what_remains(folder: RunFolder) -> str:
    if folder.final.exists():
        return f"The adapter is in {shown(folder.final)}"
    versions = {int(path.name.split("-")[1]): path for path in folder.weights.glob("policy-*")}
    step = max(versions, default=0)
    return f"The adapter after step {step} is in {shown(versions[step])}" if step else ""


def shown(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
