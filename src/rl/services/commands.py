"""The command and the variables of each service."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from inference import vllm
from rl.models.model_info import ModelInfo
from rl.planning.devices import Gpu
from rl.planning.placement import Placement
from rl_core.config import Config
from rl_core.launch import Launch

PYTHON = [sys.executable, "-P", "-m"]  # -P: a user's own trainer.py must not shadow ours
START = [*PYTHON, "rl_core.start"]
# glibc would hand each large tensor back to the kernel, and then fault in its successor 4 KiB at a time.
# One arena lets a thread reuse what another has freed.
KEEP_MEMORY = ":".join(
    f"glibc.malloc.{setting}" for setting in ("mmap_max=0", "trim_threshold=0x10000000000", "arena_max=1", "hugetlb=1")
)


@dataclass
class ServiceCommand:
    command: list[str]
    variables: dict[str, str]
    log: Path
    leftovers: list[Path]  # of an earlier life, that would be in the way


def replica_names(count: int) -> list[str]:
    return [f"inference-{number}" if number else "inference" for number in range(count)]


def is_replica(name: str) -> bool:
    return name.startswith("inference")


def services(config: Config, launch: Launch, placement: Placement, model: ModelInfo) -> dict[str, ServiceCommand]:
    """The trainer and the replicas that this machine runs."""

    def log(name: str) -> Path:
        role = name.partition("-")[0]
        return launch.folder.log(name.replace(role, launch.machine or role))

    found = {"trainer": _trainer(launch, placement, log("trainer"))} if placement.ranks else {}
    for number, name in enumerate(replica_names(placement.replicas)):
        gpus = placement.inference_gpus[number * placement.tensor_parallel :][: placement.tensor_parallel]
        address, variables = launch.servers[name], confine(gpus, placement.inference_threads)
        if placement.backend == "embedded":
            command = [*START, "inference.embedded", str(launch.file), name]
            variables |= _allocator(gpus)
        else:
            command = vllm.command(config, launch, address, _deployment(placement, gpus, model))
            variables |= vllm.variables(config, launch, len(gpus))
        found[name] = ServiceCommand(command, variables, log(name), [Path(launch.socket_dir, name)])
    return found


def _deployment(placement: Placement, gpus: list[Gpu], model: ModelInfo) -> vllm.Deployment:
    held = placement.needs["inference"]["weights"] + placement.sizes.cache_bytes
    return vllm.Deployment(
        gpus=len(gpus),
        capability=gpus[0].capability if gpus else (0, 0),
        memory_share=held / gpus[0].total_bytes if gpus else 0,
        multimodal=model.multimodal,
        experts=model.experts > 1,
        recurrent=model.recurrent_state_bytes > 0,
        eager=placement.eager,
    )


def orchestrator(module: str, launch: Launch) -> ServiceCommand:
    return ServiceCommand([*START, module, str(launch.file)], {}, launch.folder.log("orchestrator"), [])


def _trainer(launch: Launch, placement: Placement, log: Path) -> ServiceCommand:
    torchrun = [
        *(*PYTHON, "torch.distributed.run", "--nproc-per-node", str(placement.ranks), "--local-addr", "127.0.0.1"),
        # Through files: torchrun's TCP store would listen on every interface.
        *("--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file"),
        *("--rdzv-endpoint", f"{launch.socket_dir}/torchrun"),
        *("--log-dir", f"{launch.socket_dir}/torchrun-logs", "--no-python"),
    ]
    return ServiceCommand(
        # A lone rank has no one to meet, and torchrun costs seconds and half a gigabyte.
        [*torchrun * (placement.ranks > 1), *START, "trainer", str(launch.file)],
        confine(placement.trainer_gpus, placement.trainer_threads)
        | _allocator(placement.trainer_gpus)
        | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"},
        log,
        [Path(launch.socket_dir, name) for name in ("torchrun", "ranks")],
    )


def _allocator(gpus: list[Gpu]) -> dict[str, str]:
    """On a GPU, fixed segments would fragment, since every pass has another length."""
    name, value = ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True") if gpus else ("GLIBC_TUNABLES", KEEP_MEMORY)
    return {name: os.environ.get(name, value)}


def confine(gpus: list[Gpu], threads: int) -> dict[str, str]:
    return {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": ",".join(str(gpu.index) for gpu in gpus),
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
    }
