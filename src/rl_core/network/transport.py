"""Typed msgpack messages between two processes, over ZeroMQ.

Over TCP they are encrypted, and each end proves that it has the run's key (CURVE). The proof covers a `attempt`,
so that a trainer which was given up cannot talk to its successor's orchestrator.
"""

from functools import cache
from types import SimpleNamespace
from typing import Any

import msgspec
import zmq
import zmq.asyncio
from zmq.auth.thread import ThreadAuthenticator

from rl_core.network.auth import curve_pair

# With this many messages unread on each side, `send` waits.
HIGH_WATER_MARK = 8
LINGER_MILLISECONDS = 5000


def _configure(socket: zmq.Socket) -> None:
    socket.hwm = HIGH_WATER_MARK
    socket.linger = LINGER_MILLISECONDS


@cache
def _authenticator() -> ThreadAuthenticator:
    authenticator = ThreadAuthenticator(zmq.Context.shadow(zmq.asyncio.Context.instance()))
    authenticator.start()
    return authenticator


def encode(message: msgspec.Struct) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(data: bytes, kind: Any) -> Any:
    """`kind` is a message class or a union of them. Anything else on the wire is an error."""
    return msgspec.msgpack.decode(data, type=kind)


class Channel:
    """The blocking end, which connects."""

    def __init__(self, address: str, attempt: str = "") -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        _configure(self._socket)
        if address.startswith("tcp:"):
            self._socket.curve_publickey, self._socket.curve_secretkey = curve_pair(f"trainer/{attempt}")
            self._socket.curve_serverkey = curve_pair(f"orchestrator/{attempt}")[0]
        self._socket.connect(address)

    def send(self, message: msgspec.Struct) -> None:
        self._socket.send(encode(message))

    def wait(self, seconds: float) -> bool:
        """Whether a message has come."""
        return bool(self._socket.poll(int(seconds * 1000)))

    def receive_bytes(self) -> bytes:
        return self._socket.recv()

    def close(self) -> None:
        """Waits for what was sent to leave."""
        self._context.destroy()


class AsyncChannel:
    """The orchestrator's end, which listens."""

    def __init__(self, address: str, attempt: str = "") -> None:
        self._socket = zmq.asyncio.Context.instance().socket(zmq.DEALER)
        _configure(self._socket)
        if address.startswith("tcp:"):
            trainer = curve_pair(f"trainer/{attempt}")[0]
            gate = SimpleNamespace(callback=lambda domain, key: key == trainer)
            _authenticator().configure_curve_callback(attempt, gate)
            self._socket.zap_domain, self._socket.curve_server = attempt.encode(), True
            self._socket.curve_secretkey = curve_pair(f"orchestrator/{attempt}")[1]
        self._socket.bind(address)

    async def send(self, message: msgspec.Struct) -> None:
        await self._socket.send(encode(message))

    async def receive(self, kind: Any) -> Any:
        return decode(await self._socket.recv(), kind)

    def close(self) -> None:
        self._socket.close(linger=0)
