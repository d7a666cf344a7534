"""Tries an all-reduce between GPUs. On some boards and virtual machines it hangs for ever, and so would a run."""

import os
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from rl.doctor.findings import Finding
from rl.planning.devices import Gpu
from rl.services.commands import START, confine
from rl.services.processes import DEFAULTS

DEADLINE_SECONDS = 60  # from when a process has imported torch
CURES = {
    "NCCL_P2P_DISABLE": "Direct transfers between the GPUs fail, often because of IOMMU or PCIe ACS in the BIOS.",
    "NCCL_SHM_DISABLE": "Transfers through shared memory fail too, often because /dev/shm is too small.",
}


def check_all_reduce(gpus: list[Gpu], device: str = "cuda") -> Finding:
    """After a failure it turns off one transport after another, to find the cure."""
    subject = f"an NCCL all-reduce between GPUs {', '.join(str(gpu.index) for gpu in gpus)}"
    if not (failure := _all_reduce(gpus, device, {})):
        return Finding("NCCL", "ok", f"{subject} gives the right sum.")
    variables: dict[str, str] = {}
    for name, cause in CURES.items():
        variables[name] = "1"
        if not _all_reduce(gpus, device, variables):
            settings = " ".join(f"{name}=1" for name in variables)
            return Finding("NCCL", "error", f"{subject} {failure}", f"{cause} It works after: export {settings}")
    cure = "NCCL_DEBUG=INFO shows why. To train on one GPU, set CUDA_VISIBLE_DEVICES to it."
    return Finding("NCCL", "error", f"{subject} {failure}", cure)


def _all_reduce(gpus: list[Gpu], device: str, variables: dict[str, str]) -> str:
    """Returns how it failed, or nothing if it worked."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        command = [*START, "trainer.all_reduce_check", device, f"{folder}/meeting", str(DEADLINE_SECONDS)]
        shared = DEFAULTS | os.environ | confine(gpus, 1) | variables | {"WORLD_SIZE": str(len(gpus))}
        log = stack.enter_context(Path(folder, "log").open("a+", errors="replace"))
        processes = []
        for rank in map(str, range(len(gpus))):
            own = shared | {"RANK": rank, "LOCAL_RANK": rank}
            processes.append(subprocess.Popen(command, env=own, stdin=subprocess.DEVNULL, stdout=log, stderr=log))
            stack.callback(processes[-1].kill)
        statuses = {process.wait() for process in processes}
        if statuses == {0}:
            return ""
        if -signal.SIGALRM in statuses and max(statuses) <= 0:
            return f"hangs: it had not ended after {DEADLINE_SECONDS} s."
        log.seek(0)
        return f"fails:\n{log.read()[-1000:]}"
