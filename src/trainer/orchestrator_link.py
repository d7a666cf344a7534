"""Connects the trainer to the orchestrator. Rank 0 holds the socket, and passes each message on to the other ranks."""

from collections import deque
from collections.abc import Callable
from typing import TypeVar

import msgspec
import torch.distributed as dist

from rl_core.messages import Finish, TrainBatch
from rl_core.network.transport import Channel, decode, encode
from trainer.distributed import broadcast

Message = TypeVar("Message")


class OrchestratorLink:
    """Sends and receives messages. Every rank must make the same calls, and all receive the same."""

    def __init__(self, address: str, attempt: str) -> None:
        self._channel = Channel(address, attempt) if dist.get_rank() == 0 else None
        self._unread: deque[bytes] = deque()

    def send(self, message: msgspec.Struct) -> None:
        if self._channel:
            self._channel.send(message)

    def receive(self, kind: type[Message]) -> Message:
        data = b""
        if self._channel:
            self._read_all(self._channel, meanwhile=lambda: None)
            data = self._unread.popleft()
        return decode(broadcast(data), kind)

    def receive_batch(self, meanwhile: Callable[[], None]) -> TrainBatch | None:
        """Returns None after a Finish, which overtakes the batches before it. Calls `meanwhile` while it waits."""
        data = b""
        if self._channel:
            self._read_all(self._channel, meanwhile)
            must_finish = self._unread[-1] == encode(Finish())
            data = self._unread.pop() if must_finish else self._unread.popleft()
        message = decode(broadcast(data), TrainBatch | Finish)
        return None if isinstance(message, Finish) else message

    def close(self) -> None:
        if self._channel:
            self._channel.close()

    def _read_all(self, channel: Channel, meanwhile: Callable[[], None]) -> None:
        """Waits until some message is unread, and takes in all that have come."""
        while not self._unread and not channel.wait(seconds=1):
            meanwhile()
        while channel.wait(seconds=0):
            self._unread.append(channel.receive_bytes())
