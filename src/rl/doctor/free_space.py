"""Checks the free space on the GPUs, on the disks and in shared memory.

Nothing is downloaded, so the needs are rough.
"""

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
DOWNLOAD_BYTES_PER_PARAMETER = 2
CHECKPOINT_BYTES_PER_PARAMETER = 12  # the weights and two moments, in fp32
EXTRA_CHECKPOINTS = 2  # that exist for a time beside those that the config keeps
ADAPTER_SHARE = 1 / 40  # an adapter has about this share of its model's parameters
SHARED_MEMORY = Path("/dev/shm")
LEAST_SHARED_MEMORY = GIB  # Docker gives 64 MiB unless it is told otherwise


def check_gpu_memory(gpu: Gpu) -> Finding:
    text = f"GPU {gpu.index} ({gpu.name}) has {gpu.free_bytes / GIB:.1f} of {gpu.total_bytes / GIB:.1f} GiB free."
    if gpu.free_bytes < (1 - BUSY_SHARE) * gpu.total_bytes:
        cure = "nvidia-smi lists the programs that use the rest, and `rl plan` says whether a run fits beside them."
        return Finding("GPU memory", "warning", text, cure)
    return Finding("GPU memory", "ok", text)


def check_disks(config: Config, trains: bool) -> list[Finding]:
    """Returns a finding for each disk that is written to. The run folder and the model's download may share one."""
    parameters = billions_in_name(config.model) * 1e9
    run_folder = Path(config.output_dir or "outputs").expanduser().absolute()
    hub_cache = Path(constants.HF_HUB_CACHE)
    needs = [
        (run_folder, _run_folder_bytes(config, parameters, trains)),
        (hub_cache, _download_bytes(config.model, parameters, hub_cache)),
    ]

    folder_on_disk: dict[int, Path] = {}
    needed_on_disk: dict[int, float] = defaultdict(float)
    for path, size in needs:
        existing = next(folder for folder in (path, *path.parents) if folder.exists())
        disk = existing.stat().st_dev
        folder_on_disk.setdefault(disk, existing)
        needed_on_disk[disk] += size
    return [_check_disk(folder, needed_on_disk[disk]) for disk, folder in folder_on_disk.items()]


def _run_folder_bytes(config: Config, parameters: float, trains: bool) -> float:
    if not trains:
        return LEAST_RUN_BYTES
    trained = parameters * ADAPTER_SHARE if config.lora.enabled else parameters
    checkpoints = max(config.checkpoints.keep_last, 1) + EXTRA_CHECKPOINTS
    return checkpoints * trained * CHECKPOINT_BYTES_PER_PARAMETER + LEAST_RUN_BYTES


def _download_bytes(model: str, parameters: float, hub_cache: Path) -> float:
    if not parameters:
        return 0
    blobs = hub_cache / f"models--{model.replace('/', '--')}" / "blobs"
    downloaded = sum(path.stat().st_size for path in blobs.glob("*"))
    return max(0, parameters * DOWNLOAD_BYTES_PER_PARAMETER - downloaded)


def _check_disk(folder: Path, needed: float) -> Finding:
    free = shutil.disk_usage(folder).free
    text = f"the disk of {folder} has {free / GIB:.1f} GiB free, and the run needs about {needed / GIB:.1f}."
    if free < needed:
        cure = "Make room, or choose another disk: HF_HOME for the model, and --output-dir for the run."
        return Finding("disk", "warning", text, cure)
    return Finding("disk", "ok", text)


def check_shared_memory(gpus: int) -> Finding:
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.exists() else 0
    text = f"{SHARED_MEMORY} has {free / GIB:.2f} GiB free."
    if gpus > 1 and free < LEAST_SHARED_MEMORY:
        cure = "Several GPUs talk through it, and need about 1 GiB. With Docker, add: --shm-size 16g"
        return Finding("shared memory", "warning", text, cure)
    return Finding("shared memory", "ok", text)
