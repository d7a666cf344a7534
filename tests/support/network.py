"""Machines of our own: network namespaces on one bridge, which reach nothing else."""

import os
import shutil
import subprocess
import uuid
from contextlib import ExitStack

import pytest


def ip(*words):
    subprocess.run(["ip", *words], check=True)


class Network(ExitStack):
    def __init__(self):
        super().__init__()
        if os.geteuid() or not shutil.which("ip"):
            pytest.skip("network namespaces need root and iproute2")
        self._prefix, self.addresses = f"tercet-{uuid.uuid4().hex[:8]}-", {}
        self._switch = self._namespace("switch")
        ip("-n", self._switch, "link", "add", "lan", "up", "type", "bridge")

    def add(self, machine):
        """Returns the words that run a command on it."""
        own, address = self._namespace(machine), f"10.77.0.{len(self.addresses) + 1}"
        self.addresses[machine] = address
        ip("-n", self._switch, "link", "add", machine, "up", "type", "veth", "peer", "eth0", "netns", own)
        ip("-n", own, "address", "add", f"{address}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            ip("-n", own, "link", "set", link, "up")
        self.connect(machine, True)
        return ["ip", "netns", "exec", own]

    def connect(self, machine, connected):
        """Cut off, it gets no error: its packets vanish."""
        ip("-n", self._switch, "link", "set", machine, *(["master", "lan"] if connected else ["nomaster"]))

    def _namespace(self, name):
        ip("netns", "add", self._prefix + name)
        self.callback(ip, "netns", "delete", self._prefix + name)
        return self._prefix + name
