"""One life of an environment's worker: its process, and the socket to it."""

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

WORKER_PACKAGES = ("orchestrator", "rl_core", "rl_envs")


class WorkerProcess:
    def __init__(self, python: str | None, log: Path, scratch: str) -> None:
        self._end, theirs = socket.socketpair()
        variables = os.environ | ({"PYTHONPATH": _our_code_alone(Path(scratch, "code"))} if python else {})
        with theirs:
            command = [os.path.expanduser(python or sys.executable), "-P", "-m", "orchestrator.worker"]
            self._process = start_logged(
                [*command, str(theirs.fileno())], log, env=variables, pass_fds=[theirs.fileno()], process_group=0
            )

    async def connect(self) -> None:
        self._reader, self._writer = await protocol.streams(self._end)

    def send(self, message: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(protocol.encode(message))

    async def messages(self) -> AsyncIterator[Any]:
        with suppress(ConnectionError):
            while (line := await self._reader.readline()).endswith(b"\n"):
                yield protocol.decode(line)

    async def ended(self) -> int:
        """Returns its exit status, once its children are ended too."""
        while (status := self._process.poll()) is None:
            await asyncio.sleep(0.2)
        await asyncio.sleep(0.2)  # its last message may say why
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._writer.transport.abort()
        return status

    def signal(self, number: int) -> None:
        self._process.send_signal(number)


def _our_code_alone(folder: Path) -> str:
    """A path on which another interpreter finds the worker, but none of the packages installed beside it."""
    folder.mkdir(exist_ok=True)
    for name in WORKER_PACKAGES:
        with suppress(FileExistsError):
            (folder / name).symlink_to(Path(__file__).parents[2] / name)
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
