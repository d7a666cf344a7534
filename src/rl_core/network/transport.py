"""The orchestrator and the trainer exchange typed msgpack messages through these two ZeroMQ channels.

Over TCP the messages are encrypted, and each end proves that it has the run's key (CURVE). The keys also depend on
the launch's `attempt`, so that a trainer which was given up cannot talk to its successor's orchestrator.
"""

from functools import cache
from typing import Any

import msgspec
import zmq
import zmq.asyncio
from zmq.auth.thread import ThreadAuthenticator

from rl_core.network.auth import curve_keys

# With this many messages unread on each side, `send` waits.
HIGH_WATER_MARK = 8
LINGER_MILLISECONDS = 5000


def _configure(socket: zmq.Socket) -> None:
    socket.hwm = HIGH_WATER_MARK
    socket.linger = LINGER_MILLISECONDS


@cache
def _authenticator() -> ThreadAuthenticator:
    """Returns the thread that checks the keys of peers. ZeroMQ allows one for each context."""
    authenticator = ThreadAuthenticator(zmq.Context.shadow(zmq.asyncio.Context.instance()))
    authenticator.start()
    return authenticator


class _OnlyThisKey:
    """This tells the authenticator to admit only the peer with one public key."""

    def __init__(self, public_key: bytes) -> None:
        self._public_key = public_key

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._public_key


def encode(message: msgspec.Struct) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(data: bytes, kind: Any) -> Any:
    """Decodes a message of `kind`, which is a class or a union of them. Anything else on the wire is an error."""
    return msgspec.msgpack.decode(data, type=kind)


class Channel:
    """This is the trainer's end of the connection. It connects, and its calls block."""

    def __init__(self, address: str, attempt: str = "") -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        _configure(self._socket)
        if address.startswith("tcp:"):
            trainer_keys = curve_keys(f"trainer/{attempt}")
            self._socket.curve_publickey = trainer_keys.public
            self._socket.curve_secretkey = trainer_keys.secret
            self._socket.curve_serverkey = curve_keys(f"orchestrator/{attempt}").public
        self._socket.connect(address)

    def send(self, message: msgspec.Struct) -> None:
        self._socket.send(encode(message))

    def wait(self, seconds: float) -> bool:
        """Waits up to this long for a message, and tells whether one has come."""
        return bool(self._socket.poll(int(seconds * 1000)))

    def receive_bytes(self) -> bytes:
        return self._socket.recv()

    def close(self) -> None:
        """Closes the channel, after waiting for the messages that were sent to leave."""
        self._context.destroy()


class AsyncChannel:
    """This is the orchestrator's end of the connection. It listens, and its calls are coroutines."""

    def __init__(self, address: str, attempt: str = "") -> None:
        self._socket = zmq.asyncio.Context.instance().socket(zmq.DEALER)
        _configure(self._socket)
        if address.startswith("tcp:"):
            trainer_key = curve_keys(f"trainer/{attempt}").public
            _authenticator().configure_curve_callback(attempt, _OnlyThisKey(trainer_key))
            self._socket.zap_domain = attempt.encode()
            self._socket.curve_server = True
            self._socket.curve_secretkey = curve_keys(f"orchestrator/{attempt}").secret
        self._socket.bind(address)

    async def send(self, message: msgspec.Struct) -> None:
        await self._socket.send(encode(message))

    async def receive(self, kind: Any) -> Any:
        return decode(await self._socket.recv(), kind)

    def close(self) -> None:
        self._socket.close(linger=0)
