"""The ways to share out a machine's GPUs, best first. Whether one fits is for `placement.py` to say."""

from itertools import filterfalse
from typing import Literal, NamedTuple

from rl.models.model_info import ModelInfo
from rl_core.config import Config
from rl_core.errors import InputError

Role = Literal["both", "trainer", "inference"]


class GpuSplit(NamedTuple):
    """Inference takes the first GPUs, and the trainer the last. They may overlap."""

    ranks: int
    replicas: int
    tensor_parallel: int

    @property
    def serving(self) -> int:
        return self.replicas * self.tensor_parallel


def widths(model: ModelInfo, backend: str) -> list[int]:
    """Tensor parallelism must share out the attention heads evenly."""
    heads = model.key_value_heads
    even = [n for n in (1, 2, 4, 8, 16, 32, 64) if not model.heads % n and not max(n, heads) % min(n, heads)]
    return even if backend == "vllm" else [1]


def layouts(config: Config, gpus: int, model: ModelInfo, backend: str, role: Role) -> list[GpuSplit]:
    """Half for each service, in as many replicas as can be; then less even splits; then both on the same GPUs."""
    stated, possible = config.inference, widths(model, backend)
    if stated.tensor_parallel not in (None, *possible) and role != "trainer":
        raise InputError(
            f"inference.tensor_parallel = {stated.tensor_parallel} does not divide this model's {model.heads} heads "
            f"and {model.key_value_heads} key-value heads. Choose from: {', '.join(map(str, possible))}."
        )
    servers = [
        (replicas, width)
        for width in ([stated.tensor_parallel] if stated.tensor_parallel else possible)
        for replicas in ([stated.replicas] if stated.replicas else range(1, gpus + 1))
        if replicas * width <= gpus
    ]
    machines = (config.machines or (1, 0))[0]
    trainers = [config.trainer.ranks] if config.trainer.ranks else range(1, gpus + 1)
    trainers = [ranks for ranks in trainers if ranks <= gpus and not ranks * machines % config.trainer.copies]
    every = [
        GpuSplit(ranks, *server)
        for ranks in ([0] if role == "inference" else trainers)
        for server in ([(0, 1)] if role == "trainer" else servers)
    ]

    def cost(layout: GpuSplit) -> tuple[float, ...]:
        spare = gpus - layout.ranks - layout.serving
        if spare < 0:
            return 1, -layout.ranks, -layout.serving, layout.tensor_parallel
        return 0, spare, abs(layout.serving - gpus / 2 + 0.1), layout.tensor_parallel

    def could_grow(layout: GpuSplit) -> bool:
        """Whether it leaves GPUs unused for no reason."""
        spare = gpus - layout.ranks - layout.serving
        for_ranks, for_replicas = (gpus, gpus) if spare < 0 else (layout.ranks + spare, layout.serving + spare)
        more = layout.replicas + 1, layout.tensor_parallel
        return (role != "inference" and any(layout.ranks < ranks <= for_ranks for ranks in trainers)) or (
            role != "trainer" and more in servers and more[0] * more[1] <= for_replicas
        )

    return sorted(filterfalse(could_grow, every), key=cost)
