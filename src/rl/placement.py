"""Decides which service runs on which device, and with how much memory and how many threads."""

from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from rl.devices import Gpu, Machine
from rl.memory import GIB, Memory, Parts
from rl.models import Model
from rl.sizing import HEADROOM, size_inference, size_trainer
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.service import Sizes

Backend = Literal["vllm", "embedded", "attached"]
Dtype = Literal["bfloat16", "float32"]

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_CPU_BILLIONS = 1.0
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

    @property
    def inference_bytes(self) -> int:
        return sum(self.needs.get("inference", {}).values())

    @property
    def shares_a_gpu(self) -> bool:
        return any(gpu in self.trainer_gpus for gpu in self.inference_gpus)

    def describe(self) -> str:
        def where(gpus: list[Gpu], threads: int) -> str:
            if gpus:
                return f"GPU {', '.join(str(gpu.index) for gpu in gpus)} ({gpus[0].name})"
            return f"{threads} CPU thread{'s' * (threads > 1)}"

        inference = f"{self.backend} on {where(self.inference_gpus, self.inference_threads)}"
        if self.backend == "attached":
            inference = "attached"
        elif self.inference_device == "mps":
            inference = "embedded on the Apple GPU"
        if not self.ranks:
            return f"inference: {inference}; {self.dtype}"
        trainer = where(self.trainer_gpus, self.trainer_threads * self.ranks)
        trainer = f"{self.ranks} rank{'s' * (self.ranks > 1)} on {trainer}"
        lending = "; either borrows the other's while it is idle" * bool(self.sizes.shared_cores)
        return f"trainer: {trainer}; inference: {inference}{lending}; {self.dtype}"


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


def place(config: Config, machine: Machine, model: Model) -> Placement:
    gpus = usable_gpus(config, machine, model.parameters / 1e9)
    placement = _on_gpus(config, gpus, machine.cores, model) if gpus else _on_cpus(config, machine)
    return _fit(placement, config, machine, model)


def place_inference(config: Config, machine: Machine, model: Model) -> Placement:
    """For an eval, which has no trainer."""
    gpus = usable_gpus(config, machine, billions=0)
    backend, dtype = _engine(config, gpus)
    device = "cuda" if gpus else _without_cuda(config, machine, backend)
    serving = gpus[: _parallel(backend, len(gpus), model)]
    return _fit(Placement(backend, dtype, 0, [], 0, device, serving, machine.cores), config, machine, model)


def _without_cuda(config: Config, machine: Machine, backend: Backend) -> str:
    return "mps" if machine.apple_gpu and config.device == "auto" and backend == "embedded" else "cpu"


def _parallel(backend: str, offered: int, model: Model) -> int:
    """How many GPUs inference takes. Tensor parallelism must share out the attention heads evenly."""
    if backend != "vllm":
        return int(backend == "embedded")
    even = [
        n
        for n in (1, 2, 4, 8)
        if not model.heads % n and not max(n, model.key_value_heads) % min(n, model.key_value_heads)
    ]
    return max(n for n in even if n <= max(offered, 1))


def _engine(config: Config, gpus: list[Gpu]) -> tuple[Backend, Dtype]:
    inference, bf16 = config.inference, bool(gpus) and all(gpu.has_bf16 for gpu in gpus)
    dtype = config.dtype if config.dtype != "auto" else "bfloat16" if bf16 else "float32"
    if inference.url:
        return "attached", dtype
    fits_vllm = bf16 and dtype == "bfloat16"
    if inference.backend == "vllm" or inference.python or inference.args:
        if gpus and not fits_vllm:
            raise InputError(
                "on a GPU, vLLM applies adapters only in 16 bits, and this run is in float32 or lacks bfloat16. "
                'Use inference.backend = "embedded".'
            )
        return "vllm", dtype
    return "vllm" if fits_vllm and inference.backend == "auto" else "embedded", dtype


def _on_cpus(config: Config, machine: Machine) -> Placement:
    (backend, dtype), ranks, cores = _engine(config, []), config.trainer.ranks or 1, machine.cores
    device = _without_cuda(config, machine, backend)
    # More busy threads than cores is many times slower. Without staleness the services take turns, so each gets all.
    overlap = config.max_staleness > 0 and backend != "attached" and device == "cpu"
    inference_threads = max(1, cores // 2) if overlap else cores
    trainer_threads = max(1, (cores - inference_threads if overlap else cores) // ranks)
    sizes = Sizes(shared_cores=cores if overlap and backend == "embedded" and cores > 1 else 0)
    return Placement(backend, dtype, ranks, [], trainer_threads, device, [], inference_threads, sizes)


def _on_gpus(config: Config, gpus: list[Gpu], cores: int, model: Model) -> Placement:
    (backend, dtype), ranks = _engine(config, gpus), config.trainer.ranks
    if ranks and ranks > len(gpus):
        raise InputError(f"trainer.ranks = {ranks}, but each rank needs a GPU and there are {len(gpus)}.")
    count = _parallel(backend, len(gpus) - ranks if ranks else len(gpus) // 2, model)
    ranks = ranks or max(1, len(gpus) - count)
    threads = max(1, cores // (ranks + count + 1))
    return Placement(backend, dtype, ranks, gpus[-ranks:], threads, "cuda", gpus[:count], threads)


def _fit(placement: Placement, config: Config, machine: Machine, model: Model) -> Placement:
    """Fills in the sizes, the needs and any shortage."""
    backend, ranks, devices = placement.backend, placement.ranks, len(placement.inference_gpus) or 1
    gpus = dict.fromkeys(placement.inference_gpus + placement.trainer_gpus)
    memory = Memory(config, model, "cuda" if gpus else "cpu", 2 if placement.dtype == "bfloat16" else 4)
    # Each device's name, its free bytes, and how many processes of the trainer and of inference it holds.
    pools = [
        (f"GPU {gpu.index}", gpu.free_bytes, int(gpu in placement.trainer_gpus), gpu in placement.inference_gpus)
        for gpu in gpus
    ] or [("This machine", machine.free_bytes, ranks, backend != "attached")]

    def trainer(room: float) -> tuple[Sizes, Parts]:
        sizes = size_trainer(memory, ranks, int(room)) if ranks else Sizes()
        return sizes, memory.trainer(sizes, ranks) if ranks else {}

    def inference(sizes: Sizes, room: float) -> tuple[Sizes, Parts]:
        if backend == "attached":
            return sizes, {}
        sizes = size_inference(memory, backend, sizes, int(room), devices)
        return sizes, memory.inference(backend, sizes, devices)

    least_trainer, least_inference = sum(trainer(0)[1].values()), sum(inference(Sizes(), 0)[1].values())
    rooms = [
        least_trainer + (free - least_inference - least_trainer * count) * TRAINER_SHARE / count
        if both
        else free / count
        for _, free, count, both in pools
        if count
    ]
    sizes, trainer_parts = trainer(min(rooms, default=0))
    trainer_bytes = sum(trainer_parts.values())
    rooms = [free * HEADROOM - trainer_bytes * count for _, free, count, serves in pools if serves]
    sizes, inference_parts = inference(sizes, min(rooms, default=0))
    placement.sizes = replace(sizes, shared_cores=placement.sizes.shared_cores)
    placement.needs = {"trainer": trainer_parts, "inference": inference_parts}

    for name, free, count, serves in pools:
        needs = {"inference": placement.inference_bytes * serves, "the trainer": trainer_bytes * count}
        if sum(needs.values()) > free and not placement.shortage:
            wanted = " and ".join(f"{who} needs about {size / GIB:.1f}" for who, size in needs.items() if size)
            other = "choose other GPUs with CUDA_VISIBLE_DEVICES" if gpus else "close other programs"
            lower = "max_seq_len" + " and trainer.micro_batch_tokens" * bool(config.trainer.micro_batch_tokens)
            placement.shortage = (
                f"{name} has {free / GIB:.1f} GiB free, but {wanted}. Lower {lower}, use a smaller model, or {other}."
            )
    return placement
