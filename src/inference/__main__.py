"""The embedded engine as a service. HTTP runs in a thread, so loading an adapter never pauses decoding."""

import asyncio
import threading

import torch
from transformers import AutoTokenizer

from inference.engine import Engine
from inference.model import load_model
from inference.server import Server
from rl_core.config import Config
from rl_core.events import Reporter
from rl_core.service import Launch, run_service

# A CPU gains little from more rows, and the oldest requests would only finish later.
MAX_ROWS = {"cpu": 64, "mps": 64, "cuda": 512}
ACTIVATION_SHARE = 0.25  # of the memory that the weights leave


def main(config: Config, launch: Launch, reporter: Reporter) -> None:
    device = launch.inference_device
    if device == "mps" and not torch.backends.mps.is_available():
        device = "cpu"
    model = load_model(launch.model_dir, device, launch.dtype)
    spare = launch.inference_bytes - model.get_memory_footprint()
    engine = Engine(model, MAX_ROWS[device], int(spare * (1 - ACTIVATION_SHARE)))
    server = Server(engine, AutoTokenizer.from_pretrained(launch.model_dir), config.model, config.max_seq_len)

    loop = asyncio.new_event_loop()
    loop.run_until_complete(server.start(launch.inference_address))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    while True:
        engine.step()


if __name__ == "__main__":
    run_service("inference", main)
