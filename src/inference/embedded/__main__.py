"""Runs the embedded engine as a service. Its arguments are the launch file and the name of a replica or the teacher.

HTTP runs in a thread of its own, so loading an adapter never pauses decoding.
"""

import asyncio
import sys
import threading

import torch
from transformers import AutoTokenizer

from inference.embedded.engine import Engine
from inference.embedded.images import ImageExpander
from inference.embedded.loading import load_runner
from inference.embedded.server import EngineServer
from rl_core.config import Config
from rl_core.events import Reporter
from rl_core.launch import TEACHER, Launch
from rl_core.model.preprocessing import load_processor
from rl_core.service import run_service
from rl_torch.cores import Cores
from rl_torch.layers import blocks_of
from rl_torch.precision import fast_cpu_products


def main(config: Config, launch: Launch, reporter: Reporter) -> None:
    if _replica_name() == TEACHER:
        config, launch = launch.as_teacher(config)
    device = launch.inference_device
    if device == "mps" and not torch.backends.mps.is_available():
        device = "cpu"
    with fast_cpu_products(device, getattr(torch, launch.dtype)):
        serve(config, launch, device, reporter)


def serve(config: Config, launch: Launch, device: str, reporter: Reporter) -> None:
    sizes = launch.sizes
    cores = Cores(launch.socket_dir, "inference", sizes.shared_cores)
    with cores.working():
        runner = load_runner(
            launch.model_dir,
            device,
            launch.dtype,
            sizes.cache_bytes,
            config.max_seq_len,
            reporter.warn,
            config.trust_remote_code,
            launch.setup,
        )
    cores.follow(blocks_of(runner.model))
    engine = Engine(runner, sizes.requests)
    tokenizer = AutoTokenizer.from_pretrained(launch.model_dir, trust_remote_code=config.trust_remote_code)
    images = ImageExpander(load_processor(launch.model_dir, launch.setup)) if launch.setup.sees_images else None
    server = EngineServer(engine, tokenizer, config.model, config.max_seq_len, images)
    _start_in_thread(server, launch.servers[_replica_name()], launch.socket_dir)

    while True:
        engine.wait_for_work()
        with cores.working():
            while not engine.idle:
                engine.step()


def _start_in_thread(server: EngineServer, address: str, socket_dir: str) -> None:
    loop = asyncio.new_event_loop()
    loop.run_until_complete(server.start(address, socket_dir))
    threading.Thread(target=loop.run_forever, daemon=True).start()


def _replica_name() -> str:
    return sys.argv[2]


if __name__ == "__main__":
    run_service(_replica_name(), main)
