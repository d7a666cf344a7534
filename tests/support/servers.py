"""Starts an inference server alone, with the command that a run would use."""

import asyncio
import os
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

from rl.models.model_info import fetch_model
from rl.models.setups import with_setup
from rl.planning.devices import find_machine
from rl.planning.placement import place
from rl.services.commands import services
from rl.services.processes import Processes
from rl_core.config import Config
from rl_core.launch import Launch
from rl_core.logs import describe_exit
from rl_core.model.setup import ModelSetup
from rl_core.network.client import InferenceClient
from rl_core.run.folder import claim
from support.runs import VLLMS_MARK

MAX_SEQ_LEN = 256


@contextmanager
def serve(model_dir, folder, lora=True, dtype="float32", settings=None, **inference):
    """Yields the server's address."""
    config = Config(
        model=str(model_dir),
        env=[{"id": "unused"}],
        output_dir=str(folder),
        max_seq_len=MAX_SEQ_LEN,
        loss={"name": "opsd"},  # so that it is started as one that scores tokens too
        device="cpu",
        dtype=dtype,
        lora={"enabled": lora},
        inference=inference,
        **settings or {},
    )
    model = with_setup(fetch_model(config.model, config.max_seq_len), config, ModelSetup())
    placement = place(config, find_machine(), model)
    with claim(config) as run, Processes(run.reaper_lock) as processes:
        address = os.path.join(processes.socket_dir, "inference")
        where = str(run.path), str(model_dir), processes.socket_dir, {"inference": address}
        launch = Launch(*where, "cpu", "cpu", dtype, placement.sizes, model.setup)
        launch.save()
        service = services(config, launch, placement, model)["inference"]
        processes.start("inference", service)

        async def wait():
            async with InferenceClient(address) as client:
                while not await client.is_healthy():
                    status = processes.running["inference"].poll()
                    assert status is None, describe_exit(status, run.log("inference"))
                    await asyncio.sleep(0.2)

        asyncio.run(wait())
        assert (VLLMS_MARK in run.log("inference").read_text()) == (inference["backend"] == "vllm")
        yield address


@contextmanager
def url_of(socket_path):
    """Yields a local URL that forwards to a server's Unix socket."""

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.socket(socket.AF_UNIX) as server, suppress(ConnectionError):
                server.connect(socket_path)
                other = {server: self.request, self.request: server}
                while data := (source := select.select(list(other), [], [])[0][0]).recv(2**16):
                    other[source].sendall(data)

    class Proxy(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 256

    with Proxy(("127.0.0.1", 0), Forward) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_address[1]}"
        proxy.shutdown()
