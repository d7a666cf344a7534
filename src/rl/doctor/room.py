"""Checks the room on the GPUs, on the disks and in shared memory. Nothing is downloaded, so the needs are rough."""

import shutil
from collections import defaultdict
from pathlib import Path

from huggingface_hub import constants

from rl.doctor.findings import Finding
from rl.models.model_info import billions_in_name
from rl.planning.devices import Gpu
from rl.planning.memory import GIB, MIB
from rl_core.config import Config

BUSY_SHARE = 0.1  # of a GPU's memory, above which another program is using it
LEAST_RUN_BYTES = 100 * MIB
SHARED_MEMORY, LEAST_SHARED_MEMORY = Path("/dev/shm"), GIB  # Docker gives 64 MiB unless it is told otherwise


def check_gpu_memory(gpu: Gpu) -> Finding:
    text = f"GPU {gpu.index} ({gpu.name}) has {gpu.free_bytes / GIB:.1f} of {gpu.total_bytes / GIB:.1f} GiB free."
    if gpu.free_bytes < (1 - BUSY_SHARE) * gpu.total_bytes:
        cure = "nvidia-smi lists the programs that use the rest, and `rl plan` says whether a run fits beside them."
        return Finding("GPU memory", "warning", text, cure)
    return Finding("GPU memory", "ok", text)


def check_disks(config: Config, trains: bool) -> list[Finding]:
    """The model's download and the run folder may lie on one disk, or on two."""
    parameters = billions_in_name(config.model) * 1e9
    cache = Path(constants.HF_HUB_CACHE)
    blobs = cache / f"models--{config.model.replace('/', '--')}" / "blobs"
    download = max(0, 2 * parameters - sum(path.stat().st_size for path in blobs.glob("*"))) if parameters else 0
    # A checkpoint has weights and two moments in fp32. An adapter is about a fortieth of its model.
    checkpoints = max(config.checkpoints.keep_last, 1) + 2 if trains else 0
    written = 12 * checkpoints * parameters / (40 if config.lora.enabled else 1) + LEAST_RUN_BYTES

    by_disk = defaultdict(list)
    for path, size in ((Path(config.output_dir or "outputs").expanduser().absolute(), written), (cache, download)):
        existing = next(each for each in (path, *path.parents) if each.exists())
        by_disk[existing.stat().st_dev].append((existing, size))
    findings = []
    for places in by_disk.values():
        folder, needed = places[0][0], sum(size for _, size in places)
        free = shutil.disk_usage(folder).free
        text = f"the disk of {folder} has {free / GIB:.1f} GiB free, and the run needs about {needed / GIB:.1f}."
        cure = "Make room, or choose another disk: HF_HOME for the model, and --output-dir for the run."
        findings.append(Finding("disk", "ok", text) if free >= needed else Finding("disk", "warning", text, cure))
    return findings


def check_shared_memory(gpus: int) -> Finding:
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.exists() else 0
    text = f"{SHARED_MEMORY} has {free / GIB:.2f} GiB free."
    if gpus > 1 and free < LEAST_SHARED_MEMORY:
        cure = "Several GPUs talk through it, and need about 1 GiB. With Docker, add: --shm-size 16g"
        return Finding("shared memory", "warning", text, cure)
    return Finding("shared memory", "ok", text)
