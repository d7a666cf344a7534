"""Lets the trainer's ranks meet, find their shards, and exchange plain values without pickle."""

import hashlib
import math
import os
import random
from datetime import timedelta
from typing import Any

import msgspec
import numpy as np
import torch
import torch.distributed as dist

# Ranks wait as long as rollouts take. The deadline for that is the launcher's stall_timeout.
COLLECTIVE_TIMEOUT = timedelta(days=7)
END_MARK = b"."  # tells a value's own last zero bytes from the padding after it


def join(device_type: str, rendezvous_file: str, first_rank: int = 0, world_size: int = 0) -> torch.device:
    """Joins the ranks that torchrun started, here and on any other machines, and returns this rank's device."""
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans afresh for every length of sequence
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo",
        init_method=f"file://{rendezvous_file}",
        rank=first_rank + int(os.environ.get("RANK", 0)),
        world_size=world_size or int(os.environ.get("WORLD_SIZE", 1)),
        timeout=COLLECTIVE_TIMEOUT,
    )
    return device


def seed_step(seed: int, step: int) -> None:
    """Seeds this rank for dropout and a user's loss. The state follows from the step, so no checkpoint stores it."""
    digest = hashlib.sha256(f"{seed}/{step}/{dist.get_rank()}".encode()).digest()
    step_seed = int.from_bytes(digest[:4])
    torch.manual_seed(step_seed)
    np.random.seed(step_seed)
    random.seed(step_seed)


def shard_count(sharded: Any) -> int:
    """Returns into how many shards FSDP2 has cut a tensor. With HSDP, later ranks hold copies of the same shards."""
    return sharded.device_mesh.shape[-1]


def holds_a_copy(sharded: Any) -> bool:
    """Tells whether an earlier rank holds the same shard of the tensor as this one."""
    return dist.get_rank() >= shard_count(sharded)


def local_rows(sharded: Any) -> range:
    """Returns which rows of a sharded tensor this rank holds."""
    rows = len(sharded)
    rows_per_shard = math.ceil(rows / shard_count(sharded))
    first = rows_per_shard * (dist.get_rank() % shard_count(sharded))
    return range(min(first, rows), min(first + rows_per_shard, rows))


@torch.no_grad()
def local_shard(sharded: Any) -> torch.Tensor:
    """Returns this rank's rows as a plain tensor, which shares their memory."""
    return sharded.to_local().detach()


def max_over_ranks(value: float) -> float:
    """Returns the same number on every rank, so that all of them take the same branch. NaN counts as infinity."""
    shared = torch.tensor(value, dtype=torch.float64).nan_to_num(nan=torch.inf)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.item()


def on_any_rank(condition: bool) -> bool:
    return max_over_ranks(condition) > 0


def gather(value: Any) -> list[Any]:
    """Returns every rank's plain value, on every rank. torch's own all_gather_object would pickle."""
    data = bytearray(msgspec.msgpack.encode(value) + END_MARK)
    longest = int(max_over_ranks(len(data)))
    rows = torch.zeros(dist.get_world_size(), longest, dtype=torch.uint8)
    rows[dist.get_rank(), : len(data)] = torch.frombuffer(data, dtype=torch.uint8)
    dist.all_reduce(rows)
    return [msgspec.msgpack.decode(row.numpy().tobytes().rstrip(b"\0").removesuffix(END_MARK)) for row in rows]


def broadcast(data: bytes) -> bytes:
    """Returns rank 0's bytes on every rank. torch's own broadcast_object_list would pickle."""
    size = torch.tensor(len(data))
    dist.broadcast(size, 0)
    buffer = bytearray(data) if dist.get_rank() == 0 else bytearray(int(size))
    dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0)
    return bytes(buffer)
