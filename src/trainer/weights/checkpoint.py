"""Saves and restores AdamW's state. Each rank writes its own rows, and any number of ranks can read them back.

torch.distributed.checkpoint is not used, since its ranks exchange their plans as pickles.
"""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor

from rl_core import files
from rl_core.run.checkpoints import OPTIMIZER
from rl_core.run.folder import RunFolder
from rl_torch.saving import save_tensors
from trainer.distributed import holds_a_copy, local_rows
from trainer.model.policy import Policy
from trainer.optimizer import AdamW

MOMENTS = ("exp_avg", "exp_avg_sq")
PEAK_RATE = "learning_rate"  # its key in each file's metadata


def write(checkpoint: Path, policy: Policy, optimizer: AdamW, peak_rate: float) -> None:
    """Writes this rank's file into the checkpoint's hidden, unfinished folder."""
    parameters = policy.trained()
    if holds_a_copy(next(iter(parameters.values()))):
        return
    tensors = {}
    for name, state in zip(parameters, optimizer.state(), strict=True):
        for key, tensor in state.items():
            tensors[f"{name}.{key}"] = tensor.cpu()
    unfinished = files.partial(checkpoint)
    unfinished.mkdir(exist_ok=True)
    save_tensors(tensors, unfinished / f"{OPTIMIZER}{dist.get_rank():05}.safetensors", {PEAK_RATE: repr(peak_rate)})


def restore(checkpoint: Path, policy: Policy, optimizer: AdamW) -> None:
    with ExitStack() as stack:
        paths = sorted(checkpoint.glob(f"{OPTIMIZER}*"))
        shard_files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        stored_keys = set(shard_files[0].keys())
        states = []
        for name, parameter in policy.trained().items():
            state = {}
            if f"{name}.step" in stored_keys:  # a parameter that was never updated has no state
                state["step"] = shard_files[0].get_tensor(f"{name}.step").clone()
                for moment in MOMENTS:
                    state[moment] = _read_rows(shard_files, f"{name}.{moment}", local_rows(parameter))
            states.append(state)
        optimizer.load(states)


def read_peak_rate(checkpoint: Path) -> float:
    """Returns the learning rate that the run had reached."""
    stated = RunFolder(checkpoint).read_config().learning_rate
    if stated != "auto":
        return stated
    with safe_open(min(checkpoint.glob(f"{OPTIMIZER}*")), "pt") as file:
        return float(file.metadata()[PEAK_RATE])


def _read_rows(shard_files: list[Any], key: str, wanted: range) -> Tensor:
    """Reads some rows of a tensor whose rows are spread over the files, in their order."""
    pieces = []
    first_row = 0
    for file in shard_files:
        shard = file.get_tensor(key)  # it is mapped, so only the rows that are copied are read from the disk
        start = max(wanted.start - first_row, 0)
        stop = max(wanted.stop - first_row, 0)
        pieces.append(shard[start:stop])
        first_row += len(shard)
    return torch.cat(pieces)
