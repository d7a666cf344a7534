"""Starts the process of an environment's worker, and holds the socket to it."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.worker import protocol
from rl_core.logs import start_logged

WORKER_PACKAGES = ("orchestrator", "rl", "rl_core", "rl_envs")  # a bundle may import `rl.SearchEnv`
POLL_SECONDS = 0.2


class WorkerProcess:
    """Stands for one worker process, from its start to its end. A restart makes a new one."""

    def __init__(self, python: str | None, log: Path, scratch_dir: str) -> None:
        """`python` is the interpreter that the environment asks for, if that is not ours."""
        variables = dict(os.environ)
        if python:
            variables["PYTHONPATH"] = _python_path_for_worker(Path(scratch_dir, "code"))
        interpreter = os.path.expanduser(python or sys.executable)
        self._socket, workers_socket = socket.socketpair()
        with workers_socket:
            descriptor = workers_socket.fileno()
            command = [interpreter, "-P", "-m", "orchestrator.worker", str(descriptor)]
            self._process = start_logged(command, log, env=variables, pass_fds=[descriptor], process_group=0)

    async def connect(self) -> None:
        self._reader, self._writer = await protocol.open_streams(self._socket)

    def send(self, message: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(protocol.encode(message))

    async def messages(self) -> AsyncIterator[Any]:
        """Yields the worker's messages until it ends."""
        with suppress(ConnectionError):
            while True:
                line = await self._reader.readline()
                if not line.endswith(b"\n"):  # it has ended, perhaps in the middle of a message
                    return
                yield protocol.decode(line)

    async def ended(self) -> int:
        """Waits for the worker to end, kills its children, and returns its exit status."""
        while self._process.poll() is None:
            await asyncio.sleep(POLL_SECONDS)
        await asyncio.sleep(POLL_SECONDS)  # its last message may say why it has ended
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._writer.transport.abort()
        return self._process.returncode

    def signal(self, number: int) -> None:
        self._process.send_signal(number)


def _python_path_for_worker(folder: Path) -> str:
    """Returns a PYTHONPATH on which another interpreter finds our code, but no package that is installed beside it."""
    folder.mkdir(exist_ok=True)
    source_root = Path(__file__).parents[2]
    for package in WORKER_PACKAGES:
        with suppress(FileExistsError):
            (folder / package).symlink_to(source_root / package)
    inherited = os.environ.get("PYTHONPATH")
    return f"{folder}{os.pathsep}{inherited}" if inherited else str(folder)
