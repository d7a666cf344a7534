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
    capability: tuple[int, int] = (8, 9)
    driver: str = ""

    @property
    def has_bf16(self) -> bool:
        return self.capability >= (8, 0)


@dataclass(frozen=True)
class Machine:
    gpus: list[Gpu]
    cores: int
    free_bytes: int
    apple_gpu: bool = False
    trouble: str = ""  # why nvidia-smi failed


def find_machine() -> Machine:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        cores = max(1, int(limit))
    gpus, trouble = _all_gpus()
    return Machine(
        trouble=trouble,
        gpus=visible(gpus, os.environ.get("CUDA_VISIBLE_DEVICES")),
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


def _all_gpus() -> tuple[list[Gpu], str]:
    fields = "index,uuid,name,memory.total,memory.free,compute_cap,driver_version"
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
    except OSError:
        return [], ""
    except subprocess.SubprocessError as error:
        return [], f"nvidia-smi failed, so no GPU is used: {str(getattr(error, 'stdout', '') or error).strip()}"
    gpus = []
    for line in listing.splitlines():
        index, uuid, name, total, free, capability, driver = (cell.strip() for cell in line.split(","))
        memory = psutil.virtual_memory()  # a GPU that shares the machine's memory reports none of its own
        sizes = (int(total) * MIB, int(free) * MIB) if total.isdecimal() else (memory.total, memory.available)
        major, minor = capability.split(".")
        gpus.append(Gpu(int(index), uuid, name, *sizes, (int(major), int(minor)), driver))
    return gpus, ""
