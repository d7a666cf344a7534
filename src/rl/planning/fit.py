"""Shares out each device's memory between the processes that run on it, and says so if there is too little."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from rl.planning.memory import GIB, MemoryModel
from rl.planning.sizing import USABLE_SHARE, size_inference, size_trainer
from rl.planning.tuning import MemoryParts
from rl_core.sizes import Sizes

TRAINER_SHARE = 0.5  # of the memory that is left on a shared device once both services have the least they need


@dataclass(frozen=True)
class MemoryPool:
    """The memory of one GPU, or of a machine without any, and how many processes of each service use it."""

    name: str
    free_bytes: int
    trainer_processes: int
    inference_processes: int


@dataclass(frozen=True)
class MemoryFit:
    sizes: Sizes
    trainer: MemoryParts  # of each process. It is empty if the machine has none
    inference: MemoryParts
    shortage: str  # why it does not fit, or empty if it does
    idle: dict[str, int] = field(default_factory=dict)  # if they take turns, what each keeps during the other's


def fit_memory(
    memory: MemoryModel, pools: list[MemoryPool], backend: str, ranks: int, tensor_parallel: int
) -> MemoryFit:
    """Sizes the trainer, and gives inference what is left. `ranks` is how many share one copy of the model.

    All processes of a service have the same sizes, so the pool with the least room decides.
    """
    trainer_pools = [pool for pool in pools if pool.trainer_processes]
    inference_pools = [pool for pool in pools if pool.inference_processes]
    sizes = Sizes()
    trainer: MemoryParts = {}
    inference: MemoryParts = {}

    if trainer_pools:
        least_trainer = least_trainer_bytes(memory, ranks)
        least_inference = least_inference_bytes(memory, backend, tensor_parallel) if inference_pools else 0
        available = min(_bytes_for_trainer(pool, least_trainer, least_inference) for pool in trainer_pools)
        sizes = size_trainer(memory, ranks, int(available))
        trainer = memory.trainer(sizes, ranks)
    trainer_bytes = sum(trainer.values())

    if inference_pools:
        available = min(_bytes_for_inference(pool, trainer_bytes) for pool in inference_pools)
        sizes = size_inference(memory, backend, sizes, int(available), tensor_parallel)
        inference = memory.inference(backend, sizes, tensor_parallel)
    inference_bytes = sum(inference.values())

    return MemoryFit(sizes, trainer, inference, _shortage(memory, pools, trainer_bytes, inference_bytes))


def fit_taking_turns(memory: MemoryModel, pool: MemoryPool, backend: str) -> MemoryFit:
    """Sizes one rank and one replica, each of which has all of the pool but for what the other keeps while it waits."""
    idle = memory.idle_bytes(backend, memory.trainer(Sizes(), ranks=1), memory.inference(backend, Sizes()))
    sizes = size_trainer(memory, 1, pool.free_bytes - idle["inference"])
    sizes = size_inference(memory, backend, sizes, int(pool.free_bytes * USABLE_SHARE) - idle["trainer"])
    trainer = memory.trainer(sizes, ranks=1)
    inference = memory.inference(backend, sizes)

    shortage = ""
    turns = [("the trainer", trainer, idle["inference"]), ("inference", inference, idle["trainer"])]
    for service, parts, kept in turns:
        if sum(parts.values()) + kept > pool.free_bytes:
            shortage = (
                f"{pool.name} has {pool.free_bytes / GIB:.1f} GiB free, but even if the services take turns, {service} "
                f"needs about {sum(parts.values()) / GIB:.1f}, of which {parts['weights'] / GIB:.1f} are weights, "
                f"and the other keeps {kept / GIB:.1f}. {_remedies(memory, pool)}"
            )
    return MemoryFit(replace(sizes, takes_turns=True), trainer, inference, shortage, idle)


def least_trainer_bytes(memory: MemoryModel, ranks: int) -> int:
    leanest = size_trainer(memory, ranks, available_bytes=0)
    return sum(memory.trainer(leanest, ranks).values())


def least_inference_bytes(memory: MemoryModel, backend: str, tensor_parallel: int) -> int:
    leanest = size_inference(memory, backend, Sizes(), available_bytes=0, tensor_parallel=tensor_parallel)
    return sum(memory.inference(backend, leanest, tensor_parallel).values())


def _bytes_for_trainer(pool: MemoryPool, least_trainer: int, least_inference: int) -> float:
    """Returns what each of the trainer's processes may take of the pool."""
    if not pool.inference_processes:
        return pool.free_bytes / pool.trainer_processes
    spare = pool.free_bytes - least_inference * pool.inference_processes - least_trainer * pool.trainer_processes
    return least_trainer + spare * TRAINER_SHARE / pool.trainer_processes


def _bytes_for_inference(pool: MemoryPool, trainer_bytes: int) -> float:
    """Returns what each inference process may take of the pool, once the trainer has been sized."""
    spare = pool.free_bytes * USABLE_SHARE - trainer_bytes * pool.trainer_processes
    return spare / pool.inference_processes


def _shortage(memory: MemoryModel, pools: list[MemoryPool], trainer_bytes: int, inference_bytes: int) -> str:
    """Describes the first pool that is too small. Returns "" if there is none."""
    for pool in pools:
        needs = {
            "inference": inference_bytes * pool.inference_processes,
            "the trainer": trainer_bytes * pool.trainer_processes,
        }
        if sum(needs.values()) > pool.free_bytes:
            wanted = " and ".join(f"{service} needs about {size / GIB:.1f}" for service, size in needs.items() if size)
            return f"{pool.name} has {pool.free_bytes / GIB:.1f} GiB free, but {wanted}. {_remedies(memory, pool)}"
    return ""


def _remedies(memory: MemoryModel, pool: MemoryPool) -> str:
    trainer = memory.config.trainer
    settings = "max_seq_len and trainer.micro_batch_tokens" if trainer.micro_batch_tokens else "max_seq_len"
    if not memory.on_gpu:
        last_resort = "close other programs"
    elif pool.trainer_processes and not (trainer.cpu_offload or memory.model.setup.nf4):
        last_resort = "choose other GPUs with CUDA_VISIBLE_DEVICES or set trainer.cpu_offload"
    else:
        last_resort = "choose other GPUs with CUDA_VISIBLE_DEVICES"
    return f"Lower {settings}, use a smaller model, or {last_resort}."
