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
# Each variable turns off one of NCCL's transports. If the all-reduce then works, this was the cause.
CAUSE_BY_VARIABLE = {
    "NCCL_P2P_DISABLE": "Direct transfers between the GPUs fail, often because of IOMMU or PCIe ACS in the BIOS.",
    "NCCL_SHM_DISABLE": "Transfers through shared memory fail too, often because /dev/shm is too small.",
}


def check_all_reduce(gpus: list[Gpu], device: str = "cuda") -> Finding:
    """Tries an all-reduce. After a failure it turns off one transport after another, to find the cure."""
    subject = f"an NCCL all-reduce between GPUs {', '.join(str(gpu.index) for gpu in gpus)}"
    failure = _all_reduce_failure(gpus, device, {})
    if failure is None:
        return Finding("NCCL", "ok", f"{subject} gives the right sum.")

    variables: dict[str, str] = {}
    for variable, cause in CAUSE_BY_VARIABLE.items():
        variables[variable] = "1"
        if _all_reduce_failure(gpus, device, variables) is None:
            settings = " ".join(f"{name}=1" for name in variables)
            return Finding("NCCL", "error", f"{subject} {failure}", f"{cause} It works after: export {settings}")
    cure = "NCCL_DEBUG=INFO shows why. To train on one GPU, set CUDA_VISIBLE_DEVICES to it."
    return Finding("NCCL", "error", f"{subject} {failure}", cure)


def _all_reduce_failure(gpus: list[Gpu], device: str, variables: dict[str, str]) -> str | None:
    """Runs an all-reduce with one process for each GPU. Returns how it failed, or None if it worked."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        command = [*START, "trainer.all_reduce_check", device, f"{folder}/rendezvous", str(DEADLINE_SECONDS)]
        common_variables = DEFAULTS | os.environ | confine(gpus, 1) | variables | {"WORLD_SIZE": str(len(gpus))}
        log = stack.enter_context(Path(folder, "log").open("a+", errors="replace"))
        processes = []
        for rank in range(len(gpus)):
            rank_variables = common_variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = subprocess.Popen(command, env=rank_variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            stack.callback(process.kill)
            processes.append(process)

        statuses = {process.wait() for process in processes}
        if statuses == {0}:
            return None
        reached_deadline = -signal.SIGALRM in statuses
        raised_an_error = any(status > 0 for status in statuses)
        if reached_deadline and not raised_an_error:
            return f"hangs: it had not ended after {DEADLINE_SECONDS} s."
        log.seek(0)
        return f"fails:\n{log.read()[-1000:]}"
