"""The command and the variables of each service."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from inference import vllm
from rl.devices import Gpu
from rl.models import Model
from rl.placement import Placement
from rl_core.config import Config
from rl_core.service import Launch

PYTHON = [sys.executable, "-P", "-m"]  # -P: a user's own trainer.py must not shadow ours
START = [*PYTHON, "rl_core.start"]
# glibc would hand each large tensor back to the kernel, and then fault in its successor 4 KiB at a time.
# One arena lets a thread reuse what another has freed.
KEEP_MEMORY = ":".join(
    f"glibc.malloc.{setting}" for setting in ("mmap_max=0", "trim_threshold=0x10000000000", "arena_max=1", "hugetlb=1")
)


@dataclass
class Service:
    command: list[str]
    variables: dict[str, str]
    leftovers: list[Path]  # of an earlier life, that would be in the way


def services(config: Config, launch: Launch, placement: Placement, model: Model) -> dict[str, Service]:
    torchrun = [
        *(*PYTHON, "torch.distributed.run", "--nproc-per-node", str(placement.ranks), "--local-addr", "127.0.0.1"),
        # Through files: torchrun's TCP store would listen on every interface.
        *(
            "--rdzv-backend",
            "c10d",
            "--rdzv-conf",
            "store_type=file",
            "--rdzv-endpoint",
            f"{launch.socket_dir}/torchrun",
        ),
        *("--log-dir", f"{launch.socket_dir}/torchrun-logs", "--no-python"),
    ]
    found = {
        "orchestrator": Service([*START, "orchestrator", str(launch.file)], {}, []),
        "trainer": Service(
            # A lone rank has no one to meet, and torchrun costs seconds and half a gigabyte.
            [*torchrun * (placement.ranks > 1), *START, "trainer", str(launch.file)],
            _confine(placement.trainer_gpus, placement.trainer_threads)
            | _allocator(placement.trainer_gpus)
            | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
            [Path(launch.socket_dir, name) for name in ("torchrun", "ranks")],
        ),
    }
    if not placement.ranks:
        found = {"orchestrator": Service([*START, "orchestrator.evaluate", str(launch.file)], {}, [])}
    gpus, socket = placement.inference_gpus, [Path(launch.inference_address)]
    variables = _confine(gpus, placement.inference_threads)
    if placement.backend == "embedded":
        found["inference"] = Service([*START, "inference", str(launch.file)], variables | _allocator(gpus), socket)
    elif placement.backend == "vllm":
        share = placement.inference_bytes / gpus[0].total_bytes if gpus else 0
        command = vllm.command(config, launch, len(gpus), share, model.multimodal)
        defaults = {name: value for name, value in vllm.variables(len(gpus)).items() if name not in os.environ}
        # vLLM runs tools, such as ninja, that are installed beside its interpreter.
        tools = os.path.dirname(os.path.abspath(shutil.which(command[0]) or command[0]))
        path = {"PATH": os.pathsep.join([tools, os.environ.get("PATH", os.defpath)])}
        found["inference"] = Service(
            command, defaults | variables | path | {"VLLM_RPC_BASE_PATH": launch.socket_dir}, socket
        )
    return found


def _allocator(gpus: list[Gpu]) -> dict[str, str]:
    """On a GPU, fixed segments would fragment, since every pass has another length."""
    name, value = ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True") if gpus else ("GLIBC_TUNABLES", KEEP_MEMORY)
    return {name: os.environ.get(name, value)}


def _confine(gpus: list[Gpu], threads: int) -> dict[str, str]:
    return {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": ",".join(str(gpu.index) for gpu in gpus),
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
    }
