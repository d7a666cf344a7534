"""The embedded engine as a service. HTTP runs in a thread, so loading an adapter never pauses decoding.

Its second argument is the replica's name.
"""

import asyncio
import sys
import threading

import torch
from transformers import AutoTokenizer

from inference.embedded.engine import Engine
from inference.embedded.loading import load_runner
from inference.embedded.server import Server
from rl_core.config import Config
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.service import run_service
from rl_torch.cores import Cores
from rl_torch.layers import blocks_of
from rl_torch.precision import fast_cpu_products


def main(config: Config, launch: Launch, reporter: Reporter) -> None:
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
        )
    cores.follow(blocks_of(runner.model))
    engine = Engine(runner, sizes.requests)
    tokenizer = AutoTokenizer.from_pretrained(launch.model_dir, trust_remote_code=config.trust_remote_code)
    server = Server(engine, tokenizer, config.model, config.max_seq_len)

    loop = asyncio.new_event_loop()
    loop.run_until_complete(server.start(launch.servers[sys.argv[2]], launch.socket_dir))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    while True:
        engine.wait_for_work()
        with cores.working():
            while not engine.idle:
                engine.step()


if __name__ == "__main__":
    run_service(sys.argv[2], main)
