"""Starts the services' processes, in a way that lets none outlive the launcher."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from rl.services import reaper
from rl.services.commands import PYTHON, ServiceCommand
from rl_core.logs import start_logged
from rl_core.network.heartbeat import IoBytes

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# The user's own variables win over these.
DEFAULTS = {
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
    # How long an OpenMP thread spins for the others before it sleeps. The default of 300,000 is milliseconds. If
    # another program has the awaited thread's core, every operation takes that long, and a pass has thousands.
    "GOMP_SPINCOUNT": "1000",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "PYTHONFAULTHANDLER": "1",  # a crash in native code prints the stacks
    "PYTHONUNBUFFERED": "1",
    "SPT_NOENV": "1",  # vLLM renames its processes, which would overwrite the variable that marks them
    "TOKENIZERS_PARALLELISM": "false",
    "WANDB_ERROR_REPORTING": "false",
}
# Container images often set this. Without cached bytecode, every service takes three times as long to start.
CACHE_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}
MAX_TEMP_DIR_LENGTH = 47  # a Unix socket's path holds about 100 bytes. Our folder's name takes 16, and vLLM's take 37


class Processes:
    """Owns the services' processes on this machine, the folder of their sockets, and the reaper that guards both."""

    def __init__(self, lock: Path) -> None:
        """The reaper holds `lock` until every process has ended."""
        temp_dir = tempfile.gettempdir()
        if len(temp_dir) > MAX_TEMP_DIR_LENGTH:
            temp_dir = "/tmp"
        self.socket_dir = tempfile.mkdtemp(prefix="tercet-", dir=temp_dir)
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        self._lock = lock
        self._start_reaper()
        _raise_open_file_limit()

    def start(self, name: str, service: ServiceCommand) -> None:
        for path in service.leftovers:
            path.unlink(missing_ok=True)
        self.running[name] = start_logged(
            service.command,
            service.log,
            env={**DEFAULTS, **os.environ, **CACHE_BYTECODE, **service.variables, reaper.MARKER: self._marker(name)},
            start_new_session=True,  # Ctrl-C reaches the launcher alone
        )
        self._tell_reaper()

    def members(self, name: str) -> list[psutil.Process]:
        """Returns the service's process, and all that it has started."""
        return reaper.members([self.running[name].pid], self._marker(name))

    def end(self, name: str, grace: float = reaper.GRACE_SECONDS) -> None:
        """Ends a service with all that it has started. Nothing is saved."""
        if name not in self.running:
            return
        process = self.running[name]
        members = self.members(name)
        if name == "orchestrator" and grace:  # it closes W&B, and lets the environments tear down
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(grace)
        if name == "trainer":  # it ignores SIGTERM, so there is nothing to wait for
            grace = 0
        reaper.end(lambda: self.members(name), grace, members)
        self.running.pop(name).poll()
        self._tell_reaper()  # the id may go to another program

    def keep_reaper_alive(self) -> None:
        if self._reaper.poll() is not None:
            self._start_reaper()
        self._reaper.send_signal(signal.SIGCONT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """If this is interrupted too, the reaper finishes it."""
        grace = 0 if error_type is KeyboardInterrupt else reaper.GRACE_SECONDS
        for name in ["trainer", "orchestrator", *self.running]:
            self.end(name, grace)
        self._reaper.kill()
        self._reaper.communicate()
        shutil.rmtree(self.socket_dir, ignore_errors=True)

    def _marker(self, name: str) -> str:
        return f"{self.socket_dir}/{name}/"

    def _start_reaper(self) -> None:
        command = [*PYTHON, "rl.services.reaper", self.socket_dir, str(self._lock)]
        self._reaper = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, start_new_session=True
        )
        self._tell_reaper()

    def _tell_reaper(self) -> None:
        """Sends it one line, with the session of each running service."""
        assert self._reaper.stdin
        sessions = " ".join(str(process.pid) for process in self.running.values())
        with suppress(BrokenPipeError):
            self._reaper.stdin.write(f"{sessions}\n".encode())


def io_bytes_of(processes: Iterable[psutil.Process]) -> IoBytes:
    """Adds up what the processes have written and read. Only Linux counts it."""
    total = IoBytes()
    for process in processes:
        with suppress(psutil.Error, AttributeError):
            if not process.name().startswith("wandb"):  # it keeps writing while a run is stalled
                counters = process.io_counters()
                total += IoBytes(counters.write_chars, counters.read_chars)
    return total


def _raise_open_file_limit() -> None:
    """Each rollout in flight holds a connection."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8192 if hard == resource.RLIM_INFINITY else min(hard, 2**18)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
