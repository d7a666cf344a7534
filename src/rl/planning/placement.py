"""Decides which service runs on which device, and with how much memory and how many threads."""

import dataclasses
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from inference.vllm import NO_FLOAT16
from rl.models.model_info import ModelInfo
from rl.planning.devices import Gpu, Machine
from rl.planning.layouts import GpuSplit, Role, layouts, widths
from rl.planning.memory import GIB, MemoryModel, Parts
from rl.planning.sizing import HEADROOM, size_inference, size_trainer
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.sizes import Dtype, Sizes

Backend = Literal["vllm", "embedded", "attached"]

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_CPU_BILLIONS = 1.0
MACHINE_GPUS, MOST_RANKS = 8, 1024  # within which a layout that fits is looked for
USEFUL_CACHE = 32  # rollouts of max_seq_len. With less, a replica is better spread over more GPUs
TRAINER_SHARE = 0.5  # of the memory that is left on a shared device once both services have the least they need


@dataclass
class Placement:
    backend: Backend
    dtype: Dtype
    ranks: int
    trainer_gpus: list[Gpu]
    trainer_threads: int  # for each rank
    inference_device: str
    inference_gpus: list[Gpu]
    inference_threads: int
    sizes: Sizes = field(default_factory=Sizes)
    needs: dict[str, Parts] = field(default_factory=dict)  # of the trainer and of inference, on each of their devices
    shortage: str = ""  # why it does not fit
    gpus_needed: int | None = None  # of this size, if it does not fit and some number would do
    replicas: int = 1
    cached_rollouts: int = 0  # of max_seq_len, on each replica
    eager: bool = False  # whether vLLM runs without compilation and CUDA graphs

    @property
    def tensor_parallel(self) -> int:
        return max(1, len(self.inference_gpus) // max(self.replicas, 1))

    @property
    def inference_bytes(self) -> int:
        return sum(self.needs.get("inference", {}).values())

    @property
    def shares_a_gpu(self) -> bool:
        return any(gpu in self.trainer_gpus for gpu in self.inference_gpus)

    @property
    def caution(self) -> str:
        cramped = self.backend == "vllm" and self.inference_gpus and self.cached_rollouts < USEFUL_CACHE // 4
        text = f"a replica's KV cache holds only {self.cached_rollouts} rollouts of max_seq_len, so sampling is slow."
        return text if cramped and not self.shortage else ""

    def describe(self) -> str:
        def where(gpus: list[Gpu], threads: int) -> str:
            if gpus:
                return f"GPU {', '.join(str(gpu.index) for gpu in gpus)} ({gpus[0].name})"
            return f"{threads} CPU thread{'s' * (threads > 1)}"

        several = f", {self.replicas} replicas" * (self.replicas > 1)
        width = f", {self.tensor_parallel} GPUs each" if several else ", tensor-parallel"
        inference = f"{self.backend}{several}{width * (self.tensor_parallel > 1)}"
        inference += f" on {where(self.inference_gpus, self.inference_threads * self.replicas)}"
        if self.backend == "attached":
            inference = "attached"
        elif self.inference_device == "mps":
            inference = "embedded on the Apple GPU"
        if not self.ranks:
            return f"inference: {inference}; {self.dtype}"
        trainer = where(self.trainer_gpus, self.trainer_threads * self.ranks)
        trainer = f"{self.ranks} rank{'s' * (self.ranks > 1)} on {trainer}"
        if not self.replicas and self.backend != "attached":
            return f"trainer: {trainer}; {self.dtype}"
        lending = "; either borrows the other's while it is idle" * bool(self.sizes.shared_cores)
        return f"trainer: {trainer}; inference: {inference}{lending}; {self.dtype}"


NOWHERE = Placement("attached", "float32", 0, [], 0, "cpu", [], 0, replicas=0)


def usable_gpus(config: Config, machine: Machine, billions: float) -> list[Gpu]:
    """The GPUs to train on. Refuses to crawl through a large model on the CPU, unless the user chose that."""
    if config.device == "cuda" and not machine.gpus:
        raise InputError('device = "cuda", but nvidia-smi and CUDA_VISIBLE_DEVICES leave no GPU.')
    if config.device == "auto" and not machine.gpus and billions >= MAX_CPU_BILLIONS:
        raise InputError(
            f'no NVIDIA GPU was found, and "{config.model}" is too large to train at a useful speed on a CPU.\n'
            f"To try a smaller model, add: --model {SMALL_MODEL} --batch-size {2 * config.rollouts_per_example} "
            "--max-steps 3 --sampling.max-tokens 64\nTo train this one on the CPU anyway, add: --device cpu"
        )
    return [] if config.device == "cpu" else machine.gpus


def place(config: Config, machine: Machine, model: ModelInfo, role: Role = "both") -> Placement:
    """`role` is what this machine runs. An eval has only inference, and SFT only the trainer."""
    gpus = usable_gpus(config, machine, 0 if role == "inference" else model.parameters / 1e9)
    role = "trainer" if role == "both" and (config.is_sft or config.inference.url) else role
    if not gpus:
        return _fit(_on_cpus(config, machine, role), config, machine, model)
    if not (placement := _best(config, machine, model, role)):
        stated = {
            "trainer.distributed": config.trainer.ranks,
            "trainer.copies": config.trainer.copies > 1 and config.trainer.copies,
        }
        stated |= {f"inference.{key}": getattr(config.inference, key) for key in ("replicas", "tensor_parallel")}
        settings = ", ".join(f"{key} = {value}" for key, value in stated.items() if value)
        raise InputError(
            f"{settings}: there is no such split of {len(gpus)} GPU{'s' * (len(gpus) > 1)}. Leave it to the plan."
        )
    if placement.shortage:
        placement.gpus_needed, advice = _gpus_needed(config, machine, model, role)
        others = "Or lower max_seq_len, use a smaller model" + ", or set trainer.cpu_offload" * (role != "inference")
        # With several GPUs too few, what one of them lacks says little.
        placement.shortage = advice + (f"{others}." if placement.gpus_needed and len(gpus) > 1 else placement.shortage)
    return placement


def _best(config: Config, machine: Machine, model: ModelInfo, role: Role) -> Placement | None:
    """If none fits, the one that would be best."""
    gpus, (backend, dtype), tried = machine.gpus, choose_engine(config, machine.gpus, model.model_type), []
    for layout in layouts(config, len(gpus), model, backend, role):
        tried.append(found := _fit(_on_gpus(layout, machine, backend, dtype), config, machine, model))
        useful = backend != "vllm" or not layout.replicas or found.cached_rollouts >= USEFUL_CACHE
        if not found.shortage and useful and not found.shares_a_gpu:
            return found
    return min(tried, key=lambda each: bool(each.shortage), default=None)


def _gpus_needed(config: Config, machine: Machine, model: ModelInfo, role: Role) -> tuple[int | None, str]:
    """Of this size, and empty."""
    size = min(gpu.total_bytes for gpu in machine.gpus)
    card = dataclasses.replace(machine.gpus[0], total_bytes=size, free_bytes=size)
    needs = f"It needs at least {{}} GPUs of {size / GIB:.0f} GiB"
    unstated = {"trainer": {"ranks": None, "machines": 0}, "inference": {"replicas": None, "tensor_parallel": None}}
    free = config.model_copy(update={key: getattr(config, key).model_copy(update=it) for key, it in unstated.items()})

    def fits(count: int, role: Role) -> bool:
        other = dataclasses.replace(machine, gpus=[dataclasses.replace(card, index=at) for at in range(count)])
        return bool((found := _best(free, other, model, role)) and not found.shortage)

    if count := next((count for count in range(1, MACHINE_GPUS + 1) if fits(count, role)), 0):
        if count > len(machine.gpus):
            return count, f"{needs.format(count)}. "
        return None, "The GPUs would do if they were empty, and the split were left to the plan. "
    backend, dtype = choose_engine(config, machine.gpus, model.model_type)
    memory = MemoryModel.of(config, model, True, dtype)

    def trains(ranks: int) -> bool:
        return sum(memory.trainer(size_trainer(memory, ranks, 0), ranks).values()) <= size

    def serves(width: int) -> bool:
        return (
            sum(memory.inference(backend, size_inference(memory, backend, Sizes(), 0, width), width).values()) <= size
        )

    ranks = 0 if role == "inference" else bisect_left(range(1, MOST_RANKS + 1), True, key=trains) + 1
    width = 0 if role == "trainer" else next(filter(serves, widths(model, backend)), None)
    if ranks > MOST_RANKS or width is None:
        return None, f"No number of GPUs of {size / GIB:.0f} GiB is enough: it needs larger ones. "
    ranks *= config.trainer.copies
    if role == "trainer" and config.machines:
        machines = -(-ranks // len(machine.gpus))
        return ranks, f"{needs.format(ranks)} for the trainer: set trainer.machines = {machines}. "
    parts = [f"{count} for {name}" for name, count in (("the trainer", ranks), ("inference", width)) if count]
    advice = f"{needs.format(ranks + width)}: {' and '.join(parts)}, on several machines"
    beyond = ", and a replica over several is one that you start yourself, for inference.url" * (width > MACHINE_GPUS)
    return ranks + width, f"{advice} (trainer.machines, inference.machines){beyond}. "


def _without_cuda(config: Config, machine: Machine, backend: Backend) -> str:
    return "mps" if machine.apple_gpu and config.device == "auto" and backend == "embedded" else "cpu"


def choose_engine(config: Config, gpus: list[Gpu], model_type: str = "") -> tuple[Backend, Dtype]:
    inference, dtype = config.inference, _choose_dtype(config, gpus, model_type)
    if inference.url:
        return "attached", dtype
    fits_vllm = bool(gpus) and (dtype == "float16" or (dtype == "bfloat16" and all(gpu.has_bf16 for gpu in gpus)))
    if inference.backend == "vllm" or inference.python or inference.args:
        if gpus and not fits_vllm:
            raise InputError(
                f"on a GPU, vLLM runs only in 16 bits that the GPU has, and this run is in {dtype}. "
                'Set dtype = "auto", or use inference.backend = "embedded".'
            )
        return "vllm", dtype
    return "vllm" if fits_vllm and inference.backend == "auto" else "embedded", dtype


def _choose_dtype(config: Config, gpus: list[Gpu], model_type: str) -> Dtype:
    without_bf16 = [gpu for gpu in gpus if not gpu.has_bf16]
    if config.dtype == "float16" and model_type in NO_FLOAT16:
        raise InputError(f'a {model_type} model overflows in float16. Set dtype = "auto".')
    if config.dtype != "auto":
        return config.dtype
    if not gpus or (without_bf16 and model_type in NO_FLOAT16):
        return "float32"
    return "float16" if without_bf16 else "bfloat16"


def _on_cpus(config: Config, machine: Machine, role: Role) -> Placement:
    (backend, dtype), cores = choose_engine(config, []), machine.cores
    ranks = 0 if role == "inference" else config.trainer.ranks or 1
    replicas = 0 if role == "trainer" or backend == "attached" else config.inference.replicas or 1
    if (world := ranks * (config.machines or (1, 0))[0]) % config.trainer.copies:
        raise InputError(f"trainer.copies = {config.trainer.copies} must divide the ranks, which are {world}.")
    if replicas and (config.inference.tensor_parallel or 1) > 1:
        raise InputError("inference.tensor_parallel needs GPUs, and this run has none.")
    device = _without_cuda(config, machine, backend)
    # More busy threads than cores is many times slower. Without staleness the services take turns, so each gets all.
    overlap = config.max_staleness > 0 and ranks and replicas and device == "cpu"
    serving = max(1, cores // 2) if overlap else cores
    trainer_threads = max(1, (cores - serving if overlap else cores) // max(ranks, 1))
    sizes = Sizes(shared_cores=cores if overlap and backend == "embedded" and cores > 1 and replicas == 1 else 0)
    threads = max(1, serving // max(replicas, 1))
    return Placement(backend, dtype, ranks, [], trainer_threads, device, [], threads, sizes, replicas=replicas)


def _on_gpus(layout: GpuSplit, machine: Machine, backend: Backend, dtype: Dtype) -> Placement:
    replicas = 0 if backend == "attached" else layout.replicas
    training, serving = (
        machine.gpus[len(machine.gpus) - layout.ranks :],
        machine.gpus[: layout.serving * bool(replicas)],
    )
    threads = max(1, machine.cores // (layout.ranks + layout.serving + 1))
    return Placement(backend, dtype, layout.ranks, training, threads, "cuda", serving, threads, replicas=replicas)


def _fit(placement: Placement, config: Config, machine: Machine, model: ModelInfo) -> Placement:
    """Fills in the sizes, the needs and any shortage."""
    backend, devices = placement.backend, placement.tensor_parallel
    ranks = placement.ranks * (config.machines or (1, 0))[0] // config.trainer.copies  # that share one copy
    gpus = dict.fromkeys(placement.inference_gpus + placement.trainer_gpus)
    memory = MemoryModel.of(config, model, bool(gpus), placement.dtype)
    # Each device's name, its free bytes, and how many processes of the trainer and of inference it holds.
    pools = [
        (f"GPU {gpu.index}", gpu.free_bytes, int(gpu in placement.trainer_gpus), int(gpu in placement.inference_gpus))
        for gpu in gpus
    ] or [("This machine", machine.free_bytes, placement.ranks, placement.replicas)]

    def trainer(room: float) -> tuple[Sizes, Parts]:
        sizes = size_trainer(memory, ranks, int(room)) if ranks else Sizes()
        return sizes, memory.trainer(sizes, ranks) if ranks else {}

    def inference(sizes: Sizes, room: float) -> tuple[Sizes, Parts]:
        if not placement.replicas:
            return sizes, {}
        sizes = size_inference(memory, backend, sizes, int(room), devices)
        return sizes, memory.inference(backend, sizes, devices)

    least_trainer, least_inference = sum(trainer(0)[1].values()), sum(inference(Sizes(), 0)[1].values())
    rooms = [
        least_trainer + (free - least_inference * both - least_trainer * count) * TRAINER_SHARE / count
        if both
        else free / count
        for _, free, count, both in pools
        if count
    ]
    sizes, trainer_parts = trainer(min(rooms, default=0))
    trainer_bytes = sum(trainer_parts.values())
    rooms = [(free * HEADROOM - trainer_bytes * count) / serves for _, free, count, serves in pools if serves]
    sizes, inference_parts = inference(sizes, min(rooms, default=0))
    placement.sizes = replace(sizes, shared_cores=placement.sizes.shared_cores)
    placement.cached_rollouts = sizes.cache_bytes // max(memory.cache(config.max_seq_len, devices), 1)
    placement.needs = {"trainer": trainer_parts, "inference": inference_parts}

    for name, free, count, serves in pools:
        needs = {"inference": placement.inference_bytes * serves, "the trainer": trainer_bytes * count}
        if sum(needs.values()) > free and not placement.shortage:
            wanted = " and ".join(f"{who} needs about {size / GIB:.1f}" for who, size in needs.items() if size)
            other = "choose other GPUs with CUDA_VISIBLE_DEVICES" if gpus else "close other programs"
            other += " or set trainer.cpu_offload" * bool(gpus and count and not config.trainer.cpu_offload)
            lower = "max_seq_len" + " and trainer.micro_batch_tokens" * bool(config.trainer.micro_batch_tokens)
            placement.shortage = (
                f"{name} has {free / GIB:.1f} GiB free, but {wanted}. Lower {lower}, use a smaller model, or {other}."
            )
    return placement
