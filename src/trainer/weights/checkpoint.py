"""Saves and restores the optimizer's state, and the losses'. Any number of ranks can read what any number has written.

Each rank writes what it holds, which is some rows of every tensor, or some whole tensors. A tensor is thus its pieces
in the order of the files. torch.distributed.checkpoint is not used, since its ranks exchange their plans as pickles.
"""

import json
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor

from rl_core import files
from rl_core.algorithm.state import State, checked_state
from rl_core.run.checkpoints import OPTIMIZER
from rl_core.run.folder import RunFolder
from rl_torch.saving import save_tensors
from trainer.optimizers.updater import OptimizerState, Updater

# These are the keys of each file's metadata.
PEAK_RATE = "learning_rate"
UPDATES = "updates"
PLAIN_STATE = "plain_state"  # the optimizer's other values, with {TENSOR: its key} for each tensor within them
LOSS_STATES = "loss_states"

TENSOR = "tercet_tensor"


def write(checkpoint: Path, updater: Updater, peak_rate: float, loss_states: dict[str, State]) -> None:
    """Writes this rank's file into the checkpoint's hidden, unfinished folder."""
    if not updater.view.saves_state:
        return
    state = {f"{name}.{key}": value for name, by_key in updater.state().items() for key, value in by_key.items()}
    tensors: dict[str, Tensor] = {}
    outlines = {key: _take_tensors(value, key, tensors) for key, value in state.items()}
    plain_state = checked_state({key: value for key, value in outlines.items() if key not in tensors}, "the optimizer")
    metadata = {
        PEAK_RATE: repr(peak_rate),
        UPDATES: str(updater.update_count),
        PLAIN_STATE: json.dumps(plain_state),
        LOSS_STATES: json.dumps(loss_states),
    }
    unfinished = files.partial(checkpoint)
    unfinished.mkdir(exist_ok=True)
    save_tensors(tensors, unfinished / f"{OPTIMIZER}{dist.get_rank():05}.safetensors", metadata)


def restore(checkpoint: Path, updater: Updater) -> None:
    stored: dict[str, Any] = {}
    files_with_key = defaultdict(list)
    with ExitStack() as stack:
        for path in sorted(checkpoint.glob(f"{OPTIMIZER}*")):
            file = stack.enter_context(safe_open(path, "pt"))
            stored |= json.loads((file.metadata() or {}).get(PLAIN_STATE, "{}"))
            for key in file.keys():  # noqa: SIM118
                files_with_key[key].append(file)
        for key, shard_files in files_with_key.items():
            name, _, _ = key.rpartition(".")
            if name in updater.view.weights:
                stored[key] = _read_rows(shard_files, key, updater.view.rows_of(name))

    state: OptimizerState = defaultdict(dict)
    for key, value in stored.items():
        name, _, own_key = key.rpartition(".")
        if name in updater.view.weights and "/" not in own_key:  # those with a slash are within another value
            state[name][own_key] = _put_tensors(value, stored)
    updater.load(state)
    # Where the metadata has no count, the optimizer is AdamW, which has its own.
    counted = _metadata(checkpoint).get(UPDATES)
    updater.update_count = int(counted or max((by_key["step"] for by_key in state.values()), default=0))


def read_loss_states(checkpoint: Path) -> dict[str, State]:
    """Returns each objective's state, by its label."""
    return json.loads(_metadata(checkpoint).get(LOSS_STATES, "{}"))


def read_peak_rate(checkpoint: Path) -> float:
    """Returns the learning rate that the run had reached."""
    stated = RunFolder(checkpoint).read_config().learning_rate
    if stated != "auto":
        return stated
    return float(_metadata(checkpoint)[PEAK_RATE])


def _take_tensors(value: Any, key: str, tensors: dict[str, Tensor]) -> Any:
    """Moves every tensor in a value to `tensors`, also from within lists and dicts, and returns what is left."""
    if isinstance(value, Tensor):
        tensors[key] = value.cpu().contiguous()
        return {TENSOR: key}
    if isinstance(value, list | tuple):
        return [_take_tensors(inner, f"{key}/{index}", tensors) for index, inner in enumerate(value)]
    if isinstance(value, dict):
        return {name: _take_tensors(value[name], f"{key}/{index}", tensors) for index, name in enumerate(value)}
    return value


def _put_tensors(value: Any, tensors: dict[str, Any]) -> Any:
    """Undoes `_take_tensors`."""
    if isinstance(value, list):
        return [_put_tensors(inner, tensors) for inner in value]
    if isinstance(value, dict) and TENSOR in value:
        return tensors[value[TENSOR]]
    if isinstance(value, dict):
        return {name: _put_tensors(inner, tensors) for name, inner in value.items()}
    return value


def _metadata(checkpoint: Path) -> dict[str, str]:
    with safe_open(min(checkpoint.glob(f"{OPTIMIZER}*")), "pt") as file:
        return file.metadata() or {}


def _read_rows(shard_files: list[Any], key: str, wanted: slice) -> Tensor:
    """Reads some rows of a tensor whose rows are spread over the files, in their order."""
    shards = [file.get_tensor(key) for file in shard_files]  # mapped, so only the rows that are copied are read
    if shards[0].ndim == 0:  # a single number, such as a count of steps
        return shards[0].clone()
    start, stop, _ = wanted.indices(sum(map(len, shards)))
    pieces = []
    first_row = 0
    for shard in shards:
        pieces.append(shard[max(start - first_row, 0) : max(stop - first_row, 0)])
        first_row += len(shard)
    return torch.cat(pieces)
