"""Chooses the checks that a run needs on this machine."""

from collections.abc import Iterator

from rl.doctor.cuda import check_compiler, check_driver
from rl.doctor.findings import Finding
from rl.doctor.free_space import check_disks, check_shared_memory
from rl.doctor.nccl import check_all_reduce
from rl.planning.backend import choose_backend, choose_dtype
from rl.planning.devices import Gpu, Machine
from rl.planning.layouts import Role
from rl.planning.placement import Placement
from rl_core.config import Config


def check_machine(config: Config, machine: Machine, role: Role = "both") -> Iterator[Finding]:
    """Runs the quick checks, which need no file of the model. Whether the model fits in memory is for the plan."""
    gpus = [] if config.device == "cpu" else machine.gpus
    if machine.nvidia_smi_error and config.device != "cpu":
        cure = "If the driver was just updated, restart the machine."
        yield Finding("driver", "warning", machine.nvidia_smi_error, cure)
    if gpus:
        starts_vllm = _starts_vllm(config, gpus, role)
        yield check_driver(gpus)
        yield check_compiler(config.inference.python if starts_vllm else None, starts_vllm)
    yield from check_disks(config, trains=role != "inference")
    yield check_shared_memory(len(gpus))


def check_collectives(placement: Placement) -> Iterator[Finding]:
    """Tries an all-reduce between the GPUs that will need one: the trainer's, and tensor-parallel replicas'."""
    gpus: set[Gpu] = set()
    if placement.ranks > 1:
        gpus.update(placement.trainer_gpus)
    if placement.tensor_parallel > 1:
        gpus.update(placement.inference_gpus)
    if gpus:
        yield check_all_reduce(sorted(gpus, key=lambda gpu: gpu.index))


def _starts_vllm(config: Config, gpus: list[Gpu], role: Role) -> bool:
    if role == "trainer" or config.is_sft:
        return False
    return choose_backend(config, gpus, choose_dtype(config, gpus)) == "vllm"
