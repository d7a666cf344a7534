"""The trainer's processes: how they meet, agree, and hear from the orchestrator."""

import os
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any, get_args

import msgspec
import torch
import torch.distributed as dist

from rl_core.messages import Finish
from rl_core.network.transport import Channel, decode, encode

# Ranks wait as long as rollouts take. The deadline for that is the launcher's stall_timeout.
PATIENCE = timedelta(days=7)


def join(device_type: str, meeting_file: str, first_rank: int = 0, world_size: int = 0) -> torch.device:
    """Joins the ranks that torchrun started, here and on any other machines, and returns this rank's device."""
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans afresh for every length of sequence
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo",
        init_method=f"file://{meeting_file}",
        rank=first_rank + int(os.environ.get("RANK", 0)),
        world_size=world_size or int(os.environ.get("WORLD_SIZE", 1)),
        timeout=PATIENCE,
    )
    return device


def shard_count(sharded: Any) -> int:
    """Ranks from this number on hold copies of the earlier ones' shards."""
    return sharded.device_mesh.shape[-1]


def own_rows(sharded: Any) -> range:
    """This rank's part of a tensor that FSDP2 has sharded."""
    rows, count = len(sharded), shard_count(sharded)
    size, place = -(-rows // count), dist.get_rank() % count
    return range(min(size * place, rows), min(size * (place + 1), rows))


@torch.no_grad()
def local(sharded: Any) -> torch.Tensor:
    return sharded.to_local().detach()


def max_over_ranks(value: float) -> float:
    """The same number on every rank, so that all of them take the same branch."""
    shared = torch.tensor(value, dtype=torch.float64).nan_to_num(nan=torch.inf)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.item()


def gather(value: Any) -> list[Any]:
    """Every rank's plain value, on every rank. torch's own all_gather_object would pickle."""
    data = msgspec.msgpack.encode(value)
    rows = torch.zeros(dist.get_world_size(), int(max_over_ranks(len(data))) + 1, dtype=torch.uint8)
    rows[dist.get_rank(), : len(data) + 1] = torch.frombuffer(bytearray(data + b"."), dtype=torch.uint8)  # an end mark
    dist.all_reduce(rows)
    return [msgspec.msgpack.decode(row.numpy().tobytes().rstrip(b"\0")[:-1]) for row in rows]


class OrchestratorLink:
    """The channel to the orchestrator. Rank 0 holds it, and every rank receives."""

    def __init__(self, address: str, attempt: str) -> None:
        self._channel = Channel(address, attempt) if dist.get_rank() == 0 else None
        self._unread: deque[bytes] = deque()

    def send(self, message: msgspec.Struct) -> None:
        if self._channel:
            self._channel.send(message)

    def receive(self, kind: Any, meanwhile: Callable[[], None] = lambda: None) -> Any:
        """A Finish overtakes the messages before it, if `kind` allows for one."""
        may_finish = Finish in get_args(kind)
        data = bytearray(self._next(self._channel, meanwhile, may_finish) if self._channel else b"")
        size = torch.tensor(len(data))
        dist.broadcast(size, 0)
        data = data or bytearray(int(size))
        dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0)  # broadcast_object_list would pickle
        return decode(bytes(data), kind)

    def _next(self, channel: Channel, meanwhile: Callable[[], None], may_finish: bool) -> bytes:
        while not self._unread and not channel.wait(seconds=1):
            meanwhile()
        while channel.wait(seconds=0):
            self._unread.append(channel.receive_bytes())
        return self._unread.pop() if may_finish and self._unread[-1] == encode(Finish()) else self._unread.popleft()

    def close(self) -> None:
        if self._channel:
            self._channel.close()
