"""The ranks' part of a checkpoint. Each writes its own rows of AdamW's state, and any number can read them back.

torch.distributed.checkpoint is not used, since its ranks exchange their plans as pickles.
"""

import hashlib
import random
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor

from rl_core import files
from rl_core.run.checkpoints import OPTIMIZER
from rl_torch.saving import save_tensors
from trainer.distributed import own_rows, shard_count
from trainer.model.policy import Policy
from trainer.optimizer import AdamW

MOMENTS = ("exp_avg", "exp_avg_sq")


def seed_step(seed: int, step: int) -> None:
    """For dropout and a user's loss. The random state follows from the step, so a checkpoint need not store it."""
    number = int.from_bytes(hashlib.sha256(f"{seed}/{step}/{dist.get_rank()}".encode()).digest()[:4])
    for seeder in (torch.manual_seed, np.random.seed, random.seed):
        seeder(number)


def write(checkpoint: Path, policy: Policy, optimizer: AdamW) -> None:
    if dist.get_rank() >= shard_count(next(iter(policy.trained().values()))):
        return
    states = zip(policy.trained(), optimizer.state(), strict=True)
    tensors = {f"{name}.{key}": tensor.cpu() for name, state in states for key, tensor in state.items()}
    (made := files.partial(checkpoint)).mkdir(exist_ok=True)
    save_tensors(tensors, made / f"{OPTIMIZER}{dist.get_rank():05}.safetensors")


def restore(checkpoint: Path, policy: Policy, optimizer: AdamW) -> None:
    with ExitStack() as stack:
        shards = [stack.enter_context(safe_open(path, "pt")) for path in sorted(checkpoint.glob(f"{OPTIMIZER}*"))]
        stored = set(shards[0].keys())
        states = [
            {"step": shards[0].get_tensor(f"{name}.step").clone()}
            | {key: _read_rows(shards, f"{name}.{key}", own_rows(parameter)) for key in MOMENTS}
            if f"{name}.step" in stored
            else {}
            for name, parameter in policy.trained().items()
        ]
        optimizer.load(states)


def _read_rows(shards: list[Any], name: str, wanted: range) -> Tensor:
    pieces, first = [], 0
    for shard in shards:
        mapped = shard.get_tensor(name)  # only the rows that are copied are read from the disk
        pieces.append(mapped[max(wanted.start - first, 0) : max(wanted.stop - first, 0)])
        first += len(mapped)
    return torch.cat(pieces)
