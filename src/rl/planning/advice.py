"""Works out how many GPUs a run would need, when it does not fit on those that the machine has."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from rl.planning.devices import Machine
from rl.planning.fit import least_inference_bytes, least_trainer_bytes
from rl.planning.layouts import Role, tensor_parallel_sizes
from rl.planning.memory import GIB, MemoryModel
from rl_core.config import Config

# A layout that fits is looked for within these limits.
MAX_GPUS_PER_MACHINE = 8
MAX_RANKS = 1024


class GpuAdvice(NamedTuple):
    gpus_needed: int | None  # None if more GPUs of this size are not the cure
    text: str


def advise_on_gpus(
    memory: MemoryModel, machine: Machine, backend: str, role: Role, fits: Callable[[Config, Machine], bool]
) -> GpuAdvice:
    """Counts in empty GPUs of the size of the machine's smallest. `fits` tells whether a config fits on a machine."""
    gpu_bytes = min(gpu.total_bytes for gpu in machine.gpus)
    config = _without_stated_split(memory.config)
    for count in range(1, MAX_GPUS_PER_MACHINE + 1):
        if not fits(config, _with_empty_gpus(machine, count, gpu_bytes)):
            continue
        if count > len(machine.gpus):
            return GpuAdvice(count, f"{_needs_at_least(count, gpu_bytes)}.")
        return GpuAdvice(None, "The GPUs would do if they were empty, and the split were left to the plan.")
    return _advise_on_several_machines(memory, len(machine.gpus), gpu_bytes, backend, role)


def _advise_on_several_machines(
    memory: MemoryModel, gpus_per_machine: int, gpu_bytes: int, backend: str, role: Role
) -> GpuAdvice:
    config = memory.config
    ranks_per_copy = 0 if role == "inference" else _fewest_ranks(memory, gpu_bytes)
    inference_gpus = 0 if role == "trainer" else _fewest_inference_gpus(memory, backend, gpu_bytes)
    if ranks_per_copy is None or inference_gpus is None:
        return GpuAdvice(None, f"No number of GPUs of {gpu_bytes / GIB:.0f} GiB is enough: it needs larger ones.")

    ranks = ranks_per_copy * config.trainer.copies
    total = ranks + inference_gpus
    needs = _needs_at_least(total, gpu_bytes)
    if role == "trainer" and config.machines:
        machines = math.ceil(ranks / gpus_per_machine)
        return GpuAdvice(total, f"{needs} for the trainer: set trainer.machines = {machines}.")

    shares = []
    if ranks:
        shares.append(f"{ranks} for the trainer")
    if inference_gpus:
        shares.append(f"{inference_gpus} for inference")
    text = f"{needs}: {' and '.join(shares)}, on several machines (trainer.machines, inference.machines)"
    if inference_gpus > MAX_GPUS_PER_MACHINE:
        text += ", and a replica over several is one that you start yourself, for inference.url"
    return GpuAdvice(total, f"{text}.")


def _fewest_ranks(memory: MemoryModel, gpu_bytes: int) -> int | None:
    candidates = range(1, MAX_RANKS + 1)
    first_that_fits = bisect_left(candidates, True, key=lambda ranks: least_trainer_bytes(memory, ranks) <= gpu_bytes)
    return candidates[first_that_fits] if first_that_fits < len(candidates) else None


def _fewest_inference_gpus(memory: MemoryModel, backend: str, gpu_bytes: int) -> int | None:
    for tensor_parallel in tensor_parallel_sizes(memory.model, backend):
        if least_inference_bytes(memory, backend, tensor_parallel) <= gpu_bytes:
            return tensor_parallel
    return None


def _without_stated_split(config: Config) -> Config:
    trainer = config.trainer.model_copy(update={"ranks": None, "machines": 0})
    inference = config.inference.model_copy(update={"replicas": None, "tensor_parallel": None})
    return config.model_copy(update={"trainer": trainer, "inference": inference})


def _with_empty_gpus(machine: Machine, count: int, gpu_bytes: int) -> Machine:
    empty = replace(machine.gpus[0], total_bytes=gpu_bytes, free_bytes=gpu_bytes)
    return replace(machine, gpus=[replace(empty, index=index) for index in range(count)])


def _needs_at_least(count: int, gpu_bytes: int) -> str:
    return f"It needs at least {count} GPUs of {gpu_bytes / GIB:.0f} GiB"
