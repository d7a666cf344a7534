"""Finds the GPUs, cores and memory that this run may use, without importing torch."""

import os
import platform
import subprocess
from dataclasses import dataclass

import psutil

from rl_core.errors import InputError

MIB = 2**20


@dataclass(frozen=True)
class Gpu:
    index: int  # in PCI order, as nvidia-smi counts
    uuid: str
    name: str
    total_bytes: int
    free_bytes: int


@dataclass(frozen=True)
class Machine:
    gpus: list[Gpu]
    cores: int
    free_bytes: int
    apple_gpu: bool = False


def find_machine() -> Machine:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        cores = max(1, int(limit))
    return Machine(
        gpus=visible(_all_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")),
        cores=cores,
        free_bytes=psutil.virtual_memory().available,
        apple_gpu=(platform.system(), platform.machine()) == ("Darwin", "arm64"),
    )


def visible(gpus: list[Gpu], setting: str | None) -> list[Gpu]:
    """Applies CUDA_VISIBLE_DEVICES: indices, or UUIDs that may be shortened. A negative index ends the list."""
    if setting is None or not gpus:
        return gpus
    chosen: list[Gpu] = []
    for entry in (entry.strip() for entry in setting.split(",")):
        if not entry or entry.startswith("-"):
            break
        if entry.startswith("MIG-"):
            raise InputError("CUDA_VISIBLE_DEVICES names a MIG slice. Only whole GPUs are supported.")
        matches = [
            gpu for gpu in gpus if entry == str(gpu.index) or (entry[:4] == "GPU-" and gpu.uuid.startswith(entry))
        ]
        if len(matches) != 1 or matches[0] in chosen:
            known = ", ".join(f"{gpu.index} ({gpu.uuid})" for gpu in gpus)
            raise InputError(f'CUDA_VISIBLE_DEVICES: "{entry}" must name one GPU, once. This machine has: {known}.')
        chosen += matches
    return chosen


def _all_gpus() -> list[Gpu]:
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total,memory.free", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    gpus = []
    for line in listing.splitlines():
        index, uuid, name, total, free = (cell.strip() for cell in line.split(","))
        if total.isdecimal():
            gpus.append(Gpu(int(index), uuid, name, int(total) * MIB, int(free) * MIB))
        else:  # a GPU that shares the machine's memory reports none of its own
            memory = psutil.virtual_memory()
            gpus.append(Gpu(int(index), uuid, name, memory.total, memory.available))
    return gpus
