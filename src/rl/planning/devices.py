"""Finds the GPUs, cores and memory that this run may use, without importing torch."""

import os
import platform
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from rl_core.errors import InputError

MIB = 2**20
NVIDIA_SMI = [
    "nvidia-smi",
    "--query-gpu=index,uuid,name,memory.total,memory.free,compute_cap,driver_version",
    "--format=csv,noheader,nounits",
]


@dataclass(frozen=True)
class Gpu:
    """Describes one GPU, as the driver reports it."""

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
    nvidia_smi_error: str = ""


def find_machine(variables: Mapping[str, str] | None = None) -> Machine:
    """Returns the machine as a process with these variables sees it, or else as this one does."""
    gpus, nvidia_smi_error = _query_gpus()
    return Machine(
        gpus=visible_gpus(gpus, (variables or os.environ).get("CUDA_VISIBLE_DEVICES")),
        cores=_usable_cores(),
        free_bytes=psutil.virtual_memory().available,
        apple_gpu=platform.system() == "Darwin" and platform.machine() == "arm64",
        nvidia_smi_error=nvidia_smi_error,
    )


def visible_gpus(gpus: list[Gpu], setting: str | None) -> list[Gpu]:
    """Applies CUDA_VISIBLE_DEVICES, which lists indices, or UUIDs that may be shortened. A negative index ends it."""
    if setting is None or not gpus:
        return gpus
    chosen: list[Gpu] = []
    for entry in map(str.strip, setting.split(",")):
        if not entry or entry.startswith("-"):
            break
        if entry.startswith("MIG-"):
            raise InputError("CUDA_VISIBLE_DEVICES names a MIG slice. Only whole GPUs are supported.")
        matches = [gpu for gpu in gpus if _is_named_by(gpu, entry)]
        if len(matches) != 1 or matches[0] in chosen:
            known = ", ".join(f"{gpu.index} ({gpu.uuid})" for gpu in gpus)
            raise InputError(f'CUDA_VISIBLE_DEVICES: "{entry}" must name one GPU, once. This machine has: {known}.')
        chosen.append(matches[0])
    return chosen


def _is_named_by(gpu: Gpu, entry: str) -> bool:
    if entry.startswith("GPU-"):
        return gpu.uuid.startswith(entry)
    return entry == str(gpu.index)


def _usable_cores() -> int:
    """Returns OMP_NUM_THREADS if it is set, or else the physical cores that this process may run on."""
    stated = os.environ.get("OMP_NUM_THREADS", "")
    if stated.isdecimal():
        return max(1, int(stated))
    logical = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it
        logical = len(os.sched_getaffinity(0))
    physical = psutil.cpu_count(logical=False) or logical
    return min(logical, physical)


def _query_gpus() -> tuple[list[Gpu], str]:
    """Returns all of the machine's GPUs, and a message if nvidia-smi is installed but fails."""
    try:
        listing = subprocess.run(NVIDIA_SMI, capture_output=True, text=True, check=True, timeout=60).stdout
    except OSError:
        return [], ""
    except subprocess.SubprocessError as error:
        reason = getattr(error, "stdout", "") or error
        return [], f"nvidia-smi failed, so no GPU is used: {str(reason).strip()}"
    return [_parse_gpu(line) for line in listing.splitlines()], ""


def _parse_gpu(line: str) -> Gpu:
    index, uuid, name, total_mib, free_mib, capability, driver = map(str.strip, line.split(","))
    if total_mib.isdecimal():
        total_bytes = int(total_mib) * MIB
        free_bytes = int(free_mib) * MIB
    else:  # a GPU that shares the machine's memory reports none
        memory = psutil.virtual_memory()
        total_bytes = memory.total
        free_bytes = memory.available
    major, minor = capability.split(".")
    return Gpu(int(index), uuid, name, total_bytes, free_bytes, (int(major), int(minor)), driver)
