"""Lists the ways to split a machine's GPUs between the services, best first. `fit.py` says whether one fits."""

from itertools import product
from typing import Literal, NamedTuple

from rl.models.model_info import ModelInfo
from rl.planning.backend import choose_backend
from rl_core.config import Config
from rl_core.errors import InputError

Role = Literal["both", "trainer", "inference"]  # the services that a machine runs


class GpuSplit(NamedTuple):
    """Inference takes the first GPUs, and the trainer the last. They may overlap."""

    ranks: int
    replicas: int
    tensor_parallel: int

    @property
    def inference_gpus(self) -> int:
        return self.replicas * self.tensor_parallel

    def spare_gpus(self, gpus: int) -> int:
        """Returns how many of the GPUs stay unused. It is negative if the services overlap."""
        return gpus - self.ranks - self.inference_gpus


class _Replicas(NamedTuple):
    number: int
    tensor_parallel: int


def trainer_machines(config: Config) -> int:
    trainers, _ = config.machines or (1, 0)
    return trainers


def obstacle_to_turns(config: Config, on_gpu: bool) -> str:
    """Returns what the services would need in order to take turns on one device, or "" if they can."""
    inference = config.inference
    if not config.lora.enabled:
        return "LoRA"
    if (
        max(config.trainer.ranks or 1, config.trainer.copies, inference.replicas or 1, inference.tensor_parallel or 1)
        > 1
    ):
        return "one rank and one replica, on one GPU"
    if config.trainer.cpu_offload:
        return "a trainer without cpu_offload"
    if not on_gpu and choose_backend(config, [], "float32") == "vllm":
        return "a GPU or the embedded engine, since vLLM cannot sleep on a CPU"
    return ""


def tensor_parallel_sizes(model: ModelInfo, backend: str) -> list[int]:
    """Returns the numbers of GPUs among which a replica can share out the model's attention heads evenly."""
    if backend != "vllm" or model.setup.nf4:
        return [1]
    sizes = []
    for size in (1, 2, 4, 8, 16, 32, 64):
        # Where the GPUs outnumber the key-value heads, vLLM copies each of those heads to several.
        key_value_heads_fit = model.key_value_heads % size == 0 or size % model.key_value_heads == 0
        if model.heads % size == 0 and key_value_heads_fit:
            sizes.append(size)
    return sizes


def gpu_splits(config: Config, gpus: int, model: ModelInfo, backend: str, role: Role) -> list[GpuSplit]:
    """Returns the splits that the config allows, best first.

    The best gives each service half of the GPUs, in as many replicas as can be. Less even splits follow, and then
    those in which both services use the same GPUs.
    """
    rank_choices = [0] if role == "inference" else _rank_choices(config, gpus)
    replica_choices = [_Replicas(0, 1)] if role == "trainer" else _replica_choices(config, gpus, model, backend)

    def could_grow(split: GpuSplit) -> bool:
        """Tells whether either service could take more GPUs at no cost to the other."""
        spare = split.spare_gpus(gpus)
        overlap = spare < 0
        most_ranks = gpus if overlap else split.ranks + spare
        if any(split.ranks < ranks <= most_ranks for ranks in rank_choices):
            return True
        most_inference_gpus = gpus if overlap else split.inference_gpus + spare
        one_more = _Replicas(split.replicas + 1, split.tensor_parallel)
        return one_more in replica_choices and one_more.number * one_more.tensor_parallel <= most_inference_gpus

    def cost(split: GpuSplit) -> tuple[float, ...]:
        spare = split.spare_gpus(gpus)
        overlap = spare < 0
        if overlap:
            return overlap, -split.ranks, -split.inference_gpus, split.tensor_parallel
        imbalance = abs(split.inference_gpus - gpus / 2 + 0.1)  # the 0.1 gives an odd GPU to the trainer
        return overlap, spare, imbalance, split.tensor_parallel

    splits = [GpuSplit(ranks, *replicas) for ranks, replicas in product(rank_choices, replica_choices)]
    return sorted((split for split in splits if not could_grow(split)), key=cost)


def _rank_choices(config: Config, gpus: int) -> list[int]:
    """Returns the possible numbers of ranks on this machine. `trainer.copies` must divide all machines' ranks."""
    candidates = [config.trainer.ranks] if config.trainer.ranks else range(1, gpus + 1)
    machines = trainer_machines(config)
    return [ranks for ranks in candidates if ranks <= gpus and (ranks * machines) % config.trainer.copies == 0]


def _replica_choices(config: Config, gpus: int, model: ModelInfo, backend: str) -> list[_Replicas]:
    stated = config.inference
    sizes = tensor_parallel_sizes(model, backend)
    if stated.tensor_parallel is not None:
        if stated.tensor_parallel > 1 and model.setup.nf4:
            raise InputError("a model in 4 bits cannot be spread over several GPUs. Remove inference.tensor_parallel.")
        if stated.tensor_parallel not in sizes:
            raise InputError(
                f"inference.tensor_parallel = {stated.tensor_parallel} does not divide this model's {model.heads} "
                f"heads and {model.key_value_heads} key-value heads. Choose from: {', '.join(map(str, sizes))}."
            )
        sizes = [stated.tensor_parallel]
    numbers = [stated.replicas] if stated.replicas else range(1, gpus + 1)
    return [_Replicas(number, size) for size, number in product(sizes, numbers) if number * size <= gpus]
