"""Where the other machines reach this one, and the key that they must show."""

import os
import secrets
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

import psutil

from rl_core.errors import InputError
from rl_core.network.auth import RUN_KEY, SERVER_KEY, derived
from rl_core.run.folder import RunFolder
from rl_core.secrets import hide

MIN_KEY_LENGTH = 16


@dataclass
class Address:
    host: str  # an IPv4 address
    interface: str
    first_port: int | None

    @classmethod
    def find(cls, stated: str | None) -> "Address":
        """`stated` is HOST, HOST:PORT or :PORT, where an interface's name may stand for the host."""
        own = {
            each.address: name
            for name, addresses in psutil.net_if_addrs().items()
            for each in addresses
            if each.family == socket.AF_INET
        }
        choices = ", ".join(f"{address} ({name})" for address, name in own.items())
        try:
            parts = urlsplit(f"//{stated or ''}")
            name, port = parts.hostname or socket.gethostname(), parts.port
            host = next((address for address in own if own[address] == name), None) or socket.gethostbyname(name)
        except (OSError, ValueError) as error:
            raise InputError(
                f"--address {stated or socket.gethostname()}: {error}. This machine has {choices}."
            ) from None
        if not parts.hostname and host.startswith("127."):  # as Debian resolves a machine's own name
            outer = [address for address in own if not address.startswith("127.")] or ["127.0.0.1"]
            host = outer[0] if len(outer) == 1 else ""
        if host not in own:
            raise InputError(f"say with --address where the other machines reach this one. It has {choices}.")
        return cls(host, own[host], port)

    def endpoints(self, scheme: str, count: int) -> list[str]:
        """Ports in a row from the stated one, or else any that are free."""
        held = []
        try:
            for number in range(count):
                port = self.first_port + number if self.first_port else 0
                held.append(socket.create_server((self.host, port)))
            return [f"{scheme}://{self.host}:{each.getsockname()[1]}" for each in held]
        except (OSError, OverflowError) as error:
            raise InputError(f"cannot listen on {self.host}:{port}: {error}. Choose another --address.") from None
        finally:
            for each in held:
                each.close()


def take_key(folder: RunFolder, make: bool) -> str:
    """Sets the variables that the services read it from. Returns a digest, by which machines compare their keys."""
    path = folder.cluster / "key"
    if not os.environ.get(RUN_KEY):
        if make and not path.exists():
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                file.write(secrets.token_hex(32))
        try:
            os.environ[RUN_KEY] = path.read_text()
        except OSError:
            raise InputError(f"this run needs its key. Set {RUN_KEY} as on the orchestrator's machine.") from None
    os.environ[RUN_KEY] = os.environ[RUN_KEY].strip()
    if len(os.environ[RUN_KEY]) < MIN_KEY_LENGTH:
        raise InputError(f"{RUN_KEY} must have {MIN_KEY_LENGTH} characters or more. Try: openssl rand -hex 32")
    hide([RUN_KEY])
    return derived("digest").hex()[:16]


def guard_servers() -> None:
    os.environ[SERVER_KEY] = derived("inference").hex()
    hide([SERVER_KEY])
