"""Finds where the other machines reach this one, and the key that they must show."""

import os
import secrets
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

import psutil

from rl_core.errors import InputError
from rl_core.network.auth import RUN_KEY, SERVER_KEY, derived
from rl_core.run.folder import RunFolder
from rl_core.secrets import hide

MIN_KEY_LENGTH = 16


@dataclass
class Address:
    """Says where this machine listens for the others."""

    host: str  # an IPv4 address
    interface: str
    first_port: int | None

    @classmethod
    def find(cls, stated: str | None) -> Self:
        """`stated` is HOST, HOST:PORT or :PORT, where an interface's name may stand for the host."""
        interfaces = _interfaces_by_address()
        choices = ", ".join(f"{address} ({interface})" for address, interface in interfaces.items())
        try:
            parts = urlsplit(f"//{stated or ''}")
            port = parts.port
            host = _resolve(parts.hostname or socket.gethostname(), interfaces)
        except (OSError, ValueError) as error:
            raise InputError(
                f"--address {stated or socket.gethostname()}: {error}. This machine has {choices}."
            ) from None

        if not parts.hostname and _is_loopback(host):  # as Debian resolves a machine's own name
            reachable = [address for address in interfaces if not _is_loopback(address)] or ["127.0.0.1"]
            host = reachable[0] if len(reachable) == 1 else ""
        if host not in interfaces:
            raise InputError(f"say with --address where the other machines reach this one. It has {choices}.")
        return cls(host, interfaces[host], port)

    def endpoints(self, scheme: str, count: int) -> list[str]:
        """Returns URLs with ports in a row from the stated one, or else with any that are free."""
        urls = []
        with ExitStack() as listeners:  # each is held to the end, so that no port is chosen twice
            for number in range(count):
                port = self.first_port + number if self.first_port else 0
                try:
                    listener = listeners.enter_context(socket.create_server((self.host, port)))
                except (OSError, OverflowError) as error:
                    text = f"cannot listen on {self.host}:{port}: {error}. Choose another --address."
                    raise InputError(text) from None
                _, port = listener.getsockname()
                urls.append(f"{scheme}://{self.host}:{port}")
        return urls


def export_run_key(folder: RunFolder, create: bool) -> str:
    """Puts the run's key in the variable that the services read. Returns a digest, by which machines compare keys."""
    path = folder.cluster / "key"
    key = os.environ.get(RUN_KEY)
    if not key:
        if create and not path.exists():
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                file.write(secrets.token_hex(32))
        try:
            key = path.read_text()
        except OSError:
            raise InputError(f"this run needs its key. Set {RUN_KEY} as on the orchestrator's machine.") from None
    key = key.strip()
    if len(key) < MIN_KEY_LENGTH:
        raise InputError(f"{RUN_KEY} must have {MIN_KEY_LENGTH} characters or more. Try: openssl rand -hex 32")
    os.environ[RUN_KEY] = key
    hide([RUN_KEY])
    return derived("digest").hex()[:16]


def export_server_key() -> None:
    """Sets the bearer token that this process's servers will demand, and its clients send."""
    os.environ[SERVER_KEY] = derived("inference").hex()
    hide([SERVER_KEY])


def _interfaces_by_address() -> dict[str, str]:
    interfaces = {}
    for interface, addresses in psutil.net_if_addrs().items():
        for address in addresses:
            if address.family == socket.AF_INET:
                interfaces[address.address] = interface
    return interfaces


def _resolve(name: str, interfaces: dict[str, str]) -> str:
    for address, interface in interfaces.items():
        if interface == name:
            return address
    return socket.gethostbyname(name)


def _is_loopback(address: str) -> bool:
    return address.startswith("127.")
