"""Starts the services' processes, in a way that lets none outlive the launcher."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from rl.services import reaper
from rl.services.commands import ServiceCommand
from rl.supervision.restarts import ServiceFailure
from rl_core.logs import describe_exit, start_logged

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# The user's own variables win over these.
DEFAULTS = {
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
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
MAX_SOCKET_DIR = 64  # a Unix socket's path holds about 100 bytes, and vLLM's names take 37


def moved_by(processes: Iterable[psutil.Process]) -> tuple[int, int]:
    """The bytes that they have written and read. Only Linux counts them."""
    written = read = 0
    for process in processes:
        with suppress(psutil.Error, AttributeError):
            if not process.name().startswith("wandb"):
                counters = process.io_counters()
                written, read = written + counters.write_chars, read + counters.read_chars
    return written, read


class Processes:
    def __init__(self, lock: Path) -> None:
        """`lock` is held until every process has ended."""
        parent = tempfile.gettempdir()
        self.socket_dir = tempfile.mkdtemp(
            prefix="tercet-", dir=parent if len(parent) + 16 < MAX_SOCKET_DIR else "/tmp"
        )
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        self._lock, self.logs = lock, dict[str, Path]()
        self._start_reaper()
        # Each rollout in flight holds a connection.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 8192 if hard < 0 else min(hard, 2**18)), hard))

    def start(self, name: str, service: ServiceCommand) -> None:
        for path in service.leftovers:
            path.unlink(missing_ok=True)
        self.logs[name], marker = service.log, {reaper.MARKER: f"{self.socket_dir}/{name}/"}
        self.running[name] = start_logged(
            service.command,
            service.log,
            env={**DEFAULTS, **os.environ, **CACHE_BYTECODE, **service.variables, **marker},
            start_new_session=True,  # Ctrl-C reaches the launcher alone
        )
        self._tell_reaper()

    def members(self, name: str) -> list[psutil.Process]:
        return reaper.members([self.running[name].pid], f"{self.socket_dir}/{name}/")

    def exits(self) -> dict[str, int | None]:
        """Of each service that has been started. None while it runs."""
        return {name: process.poll() for name, process in self.running.items()}

    def describe_exit(self, name: str, status: int) -> str:
        return describe_exit(status, self.logs[name])

    def moved(self, skipped: Collection[str], with_environments: bool) -> tuple[int, int]:
        return moved_by(
            process
            for name in self.running.keys() - skipped
            for process in self.members(name)
            if with_environments or name != "orchestrator" or process.pid == self.running[name].pid
        )

    # What `cluster/leader.py` adds for services on other machines.

    def remote_servers(self) -> list[str]:
        return []

    def suspect(self, address: str) -> None:
        """Asks a remote server's machine to restart it, if it is stuck."""

    def trouble(self) -> ServiceFailure | None:
        return None

    def end(self, name: str, grace: float = reaper.GRACE_SECONDS) -> None:
        """With all that it has started. Nothing is saved."""
        if not (process := self.running.get(name)):
            return
        known = self.members(name)
        if name == "orchestrator" and grace:  # it closes W&B, and lets the environments tear down
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(grace)
        reaper.end(lambda: self.members(name), 0 if name == "trainer" else grace, known)
        self.running.pop(name).poll()
        self._tell_reaper()  # the id may go to another program

    def keep_reaper(self) -> None:
        if self._reaper.poll() is not None:
            self._start_reaper()
        self._reaper.send_signal(signal.SIGCONT)

    def _start_reaper(self) -> None:
        command = [sys.executable, "-P", "-m", "rl.services.reaper", self.socket_dir, str(self._lock)]
        self._reaper = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, start_new_session=True
        )
        self._tell_reaper()

    def _tell_reaper(self) -> None:
        assert self._reaper.stdin
        with suppress(BrokenPipeError):
            self._reaper.stdin.write(" ".join([*(str(each.pid) for each in self.running.values()), "\n"]).encode())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """If this is interrupted too, the reaper finishes it."""
        for name in dict.fromkeys(["trainer", "orchestrator", *self.running]):
            self.end(name, 0 if kind is KeyboardInterrupt else reaper.GRACE_SECONDS)
        self._reaper.kill()
        self._reaper.communicate()
        shutil.rmtree(self.socket_dir, ignore_errors=True)
