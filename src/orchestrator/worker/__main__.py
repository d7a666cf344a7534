"""Starts a worker: it loads the environment, then serves it. The argument is the descriptor of its socket."""

import asyncio
import faulthandler
import gc
import logging
import random
import signal
import socket
import sys
import traceback
from pathlib import Path

from orchestrator.worker import protocol
from orchestrator.worker.loading import explain, load_environment, load_examples
from orchestrator.worker.protocol import Notice
from orchestrator.worker.server import WorkerServer
from rl_core.images.store import ImageStore


def main() -> None:
    faulthandler.register(signal.SIGUSR1)  # the orchestrator asks a worker that hangs for its stacks
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    load = protocol.decode(connection.makefile("rb").readline())
    random.seed(load.seed)  # for environments that generate their examples

    def report_caveat(text: str) -> None:
        connection.sendall(protocol.encode(Notice("caveat", text)))

    def report_stage(text: str) -> None:
        connection.sendall(protocol.encode(Notice("stage", text)))

    gc.set_threshold(50_000)  # searching for garbage after every 700 objects slows the imports by a quarter
    try:
        # This stays on the main thread, because verifiers installs signal handlers.
        environment = load_environment(load, report_caveat, report_stage)
        examples, loaded = load_examples(environment, load, report_caveat)
    except Exception as error:
        traceback.print_exc()
        connection.sendall(protocol.encode(Notice("refusal", explain(error))))
        sys.exit(2)
    gc.freeze()  # what the imports made is never searched again
    gc.set_threshold(5_000)  # with more, finished rollouts would pile up, since they hold cycles
    asyncio.run(WorkerServer(environment, examples, ImageStore(Path(load.images_dir))).serve(connection, loaded))


if __name__ == "__main__":
    main()
