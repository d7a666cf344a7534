"""Starts the services' processes, in a way that lets none outlive the launcher."""

import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from rl.reaper import MARKER

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# The user's own variables win over these.
DEFAULTS = {
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "PYTHONUNBUFFERED": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "WANDB_ERROR_REPORTING": "false",
}
# Container images often set this. Without cached bytecode, every service takes three times as long to start.
CACHE_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}
MAX_SOCKET_DIR = 80  # a Unix socket's path holds about 100 bytes


class Processes:
    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        self.socket_dir = tempfile.mkdtemp(
            prefix="tercet-", dir=parent if len(parent) + 16 < MAX_SOCKET_DIR else "/tmp"
        )
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        command = [sys.executable, "-P", "-m", "rl.reaper", self.socket_dir]
        self._reaper = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
        # Each rollout in flight holds a connection.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 8192 if hard < 0 else min(hard, 8192)), hard))

    def start(self, name: str, command: Sequence[str], variables: Mapping[str, str], log: Path) -> None:
        with log.open("ab") as output:
            self.running[name] = process = subprocess.Popen(
                command,
                env={**DEFAULTS, **os.environ, **CACHE_BYTECODE, **variables, MARKER: self.socket_dir},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C reaches the launcher alone
            )
        assert self._reaper.stdin
        self._reaper.stdin.write(f"{process.pid}\n".encode())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reaper.communicate()
        for process in self.running.values():
            process.poll()
