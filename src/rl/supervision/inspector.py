"""Looks at the running processes and servers from outside, for what they cannot say of themselves."""

import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from rl.services.processes import Processes, io_bytes_of
from rl.services.stacks import dump_stacks
from rl.supervision import server_checks
from rl.supervision.remote import OtherMachines
from rl.supervision.watchdog import Progress
from rl_core.network.client import ServerActivity
from rl_core.network.heartbeat import IoBytes
from rl_core.run.folder import RunFolder

NO_SPACE_BYTES = 2**16


class Inspector:
    """Does all of the monitor's looking at the machine, so that a test of supervision need replace only this."""

    def __init__(self, processes: Processes, other_machines: OtherMachines, folder: RunFolder) -> None:
        self._processes = processes
        self._other_machines = other_machines
        self._folder = folder
        self._activity: dict[str, ServerActivity] = {}  # of each server that answered last time
        self._tokens: dict[str, int] = {}  # of each server that has ever answered

    def progress(self, servers: Mapping[str, str], with_environments: bool) -> Progress:
        self._activity = server_checks.activity_of(servers)
        for name, activity in self._activity.items():
            self._tokens[name] = activity.sampled_tokens

        io_bytes = self._other_machines.io_bytes()
        # A server that is up writes its answers to us, so it is judged by its tokens alone.
        for name in self._processes.running.keys() - self._activity.keys():
            members = self._processes.members(name)
            if name == "orchestrator" and not with_environments:
                members = [member for member in members if member.pid == self._processes.running[name].pid]
            io_bytes += io_bytes_of(members)
        logged = sum(log.stat().st_size for log in self._folder.logs.glob("*.log"))
        io_bytes = IoBytes(io_bytes.written - logged, io_bytes.read)
        return Progress(sum(self._tokens.values()), io_bytes, is_frozen=bool(self.frozen_processes()))

    def describe_servers(self, names: Collection[str]) -> list[str]:
        """Returns a line on each server, as it was when `progress` last looked."""
        lines = []
        for name in names:
            if name not in self._activity:
                lines.append(f"{name}: does not answer")
            elif self._activity[name].requests == 0:
                lines.append(f"{name}: waiting for requests")
            else:
                lines.append(f"{name}: {self._activity[name].requests} requests, no new token")
        return lines

    def frozen_processes(self) -> list[str]:
        """Returns a line on each process that a signal has stopped."""
        lines = []
        for name in self._processes.running:
            for process in self._processes.members(name):
                with suppress(psutil.Error):
                    if process.status() == psutil.STATUS_STOPPED:
                        lines.append(f"{name}: process {process.pid} is stopped by a signal")
        return lines

    def is_stuck(self, address: str) -> bool:
        return server_checks.is_stuck(address)

    def is_healthy(self, address: str) -> bool:
        return server_checks.is_healthy(address)

    def is_disk_full(self) -> bool:
        return shutil.disk_usage(self._folder.path).free < NO_SPACE_BYTES

    def dump_stacks(self, aborted: Collection[str]) -> Path:
        return dump_stacks(self._processes, self._folder, aborted)
