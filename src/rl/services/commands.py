"""Builds the command line and the environment variables of each service."""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from inference import vllm
from rl.models.model_info import ModelInfo
from rl.planning.devices import Gpu
from rl.planning.placement import Placement
from rl_core.config import Config
from rl_core.launch import TEACHER, Launch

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
    leftovers: list[Path]  # files of an earlier start, which would be in the way


def replica_names(count: int) -> list[str]:
    return [f"inference-{number}" if number else "inference" for number in range(count)]


def is_replica(name: str) -> bool:
    return name.startswith("inference")


def is_server(name: str) -> bool:
    """A server holds nothing that a restart would lose, and never exits by itself."""
    return is_replica(name) or name == TEACHER


def title(name: str) -> str:
    """Returns what messages call a service."""
    return "inference server" if name == "inference" else name.replace("inference-", "inference replica ")


def services(config: Config, launch: Launch, placement: Placement, model: ModelInfo) -> dict[str, ServiceCommand]:
    """Returns the commands of the trainer and of the replicas that this machine runs."""
    commands = {}
    if placement.ranks:
        commands["trainer"] = _trainer(launch, placement)
    for number, name in enumerate(replica_names(placement.replicas)):
        first_gpu = number * placement.tensor_parallel
        gpus = placement.inference_gpus[first_gpu : first_gpu + placement.tensor_parallel]
        commands[name] = _server(name, config, launch, placement, gpus, model, launch.file)
    return commands


def teacher(config: Config, launch: Launch, placement: Placement, model: ModelInfo) -> ServiceCommand:
    """Returns the command of the teacher's server. `placement` and `model` are the teacher's."""
    server = _server(TEACHER, *launch.as_teacher(config), placement, placement.inference_gpus, model, launch.file)
    return replace(server, leftovers=[Path(launch.teacher_address)])


def _server(
    name: str,
    config: Config,
    launch: Launch,
    placement: Placement,
    gpus: list[Gpu],
    model: ModelInfo,
    launch_file: Path,
) -> ServiceCommand:
    variables = confine(gpus, placement.inference_threads)
    if placement.backend == "embedded":
        command = [*START, "inference.embedded", str(launch_file), name]
        variables |= _allocator(gpus)
    else:
        deployment = replace(_deployment(placement, gpus, model), scores=name == TEACHER or config.asks_policy)
        command = vllm.command(config, launch, launch.servers[name], deployment)
        variables |= vllm.variables(config, launch, len(gpus))
    return ServiceCommand(command, variables, _log(launch, name), [Path(launch.socket_dir, name)])


def orchestrator(module: str, launch: Launch) -> ServiceCommand:
    return ServiceCommand([*START, module, str(launch.file)], {}, launch.folder.log("orchestrator"), [])


def confine(gpus: list[Gpu], threads: int) -> dict[str, str]:
    """Returns the variables that keep a process to these GPUs, and to so many threads."""
    return {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": ",".join(str(gpu.index) for gpu in gpus),
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
    }


def _trainer(launch: Launch, placement: Placement) -> ServiceCommand:
    command = [*START, "trainer", str(launch.file)]
    if placement.ranks > 1:  # a lone rank has no one to meet, and torchrun costs seconds and half a gigabyte
        command = [*_torchrun(launch, placement.ranks), *command]
    variables = {
        **confine(placement.trainer_gpus, placement.trainer_threads),
        **_allocator(placement.trainer_gpus),
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        # These are for a lone rank, which must not take a scheduler's. torchrun sets its own.
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
    }
    leftovers = [Path(launch.socket_dir, "torchrun"), Path(launch.socket_dir, "ranks")]
    return ServiceCommand(command, variables, _log(launch, "trainer"), leftovers)


def _torchrun(launch: Launch, ranks: int) -> list[str]:
    return [
        *(*PYTHON, "torch.distributed.run"),
        *("--nproc-per-node", str(ranks)),
        *("--local-addr", "127.0.0.1"),
        # The ranks meet through a file, since torchrun's TCP store would listen on every interface.
        *("--rdzv-backend", "c10d"),
        *("--rdzv-conf", "store_type=file"),
        *("--rdzv-endpoint", f"{launch.socket_dir}/torchrun"),
        *("--log-dir", f"{launch.socket_dir}/torchrun-logs"),
        "--no-python",
    ]


def _deployment(placement: Placement, gpus: list[Gpu], model: ModelInfo) -> vllm.Deployment:
    weights_and_kv_cache = placement.needs["inference"]["weights"] + placement.sizes.cache_bytes
    return vllm.Deployment(
        gpus=len(gpus),
        capability=gpus[0].capability if gpus else (0, 0),
        memory_share=weights_and_kv_cache / gpus[0].total_bytes if gpus else 0,
        multimodal=model.multimodal,
        experts=model.experts > 1,
        recurrent=model.recurrent_state_bytes > 0,
        eager=placement.eager,
    )


def _log(launch: Launch, service: str) -> Path:
    """On another machine than the orchestrator's, the machine's name takes the place of "trainer" or "inference"."""
    role = service.partition("-")[0]
    return launch.folder.log(service.replace(role, launch.machine or role))


def _allocator(gpus: list[Gpu]) -> dict[str, str]:
    """Returns our setting for the memory allocator, unless the user has one."""
    if gpus:  # fixed segments would fragment, since every pass has another length
        return {"PYTORCH_CUDA_ALLOC_CONF": os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")}
    return {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", KEEP_MEMORY)}
