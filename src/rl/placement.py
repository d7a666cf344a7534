"""Decides which service runs on which device, and with how much memory and how many threads."""

from dataclasses import dataclass, replace
from typing import Literal

from rl.devices import Gpu, Machine
from rl.models import Model
from rl_core.config import Config
from rl_core.errors import InputError

Backend = Literal["vllm", "embedded", "attached"]
Dtype = Literal["bfloat16", "float32"]

GIB = 2**30
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_CPU_BILLIONS = 1.0
# Estimates, beyond weights and activations: a CUDA context and the head's chunks; graphs and the smallest useful cache.
TRAINER_OVERHEAD = 3 * GIB
INFERENCE_OVERHEAD = 3 * GIB
DEDICATED_SHARE = 0.9  # of the free memory, on a GPU that inference has to itself


@dataclass(frozen=True)
class Placement:
    backend: Backend
    dtype: Dtype
    ranks: int
    trainer_gpus: list[Gpu]
    trainer_threads: int  # for each rank
    inference_device: str
    inference_gpus: list[Gpu]
    inference_threads: int
    inference_bytes: int  # on each of its devices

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
        elif self.inference_gpus:
            inference += f" with {self.inference_bytes / GIB:.1f} GiB"
        elif self.inference_device == "mps":
            inference = "embedded on the Apple GPU"
        if not self.ranks:
            return f"inference: {inference}; {self.dtype}"
        trainer = where(self.trainer_gpus, self.trainer_threads * self.ranks)
        return f"trainer: {self.ranks} rank{'s' * (self.ranks > 1)} on {trainer}; inference: {inference}; {self.dtype}"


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
    backend, dtype = _engine(config, gpus)
    if gpus:
        return _on_gpus(config, gpus, machine.cores, model, backend, dtype)

    ranks = config.trainer.ranks or 1
    device = "mps" if machine.apple_gpu and config.device == "auto" and backend == "embedded" else "cpu"
    # More busy threads than cores is many times slower. Without staleness the services take turns, so each gets all.
    overlap = config.max_staleness > 0 and backend != "attached" and device == "cpu"
    inference_threads = max(1, machine.cores // 2) if overlap else machine.cores
    trainer_threads = max(1, (machine.cores - inference_threads if overlap else machine.cores) // ranks)
    return Placement(backend, dtype, ranks, [], trainer_threads, device, [], inference_threads, machine.free_bytes // 3)


def place_inference(config: Config, machine: Machine, model: Model) -> Placement:
    """For an eval, which has no trainer."""
    if not (gpus := usable_gpus(config, machine, billions=0)):
        alone = config.model_copy(update={"max_staleness": 0})  # so that it gets every core
        return replace(place(alone, machine, replace(model, parameters=0)), ranks=0)
    backend, dtype = _engine(config, gpus)
    gpus = gpus[: _parallel(backend, len(gpus), model)]
    memory = int(min((gpu.free_bytes for gpu in gpus), default=0) * DEDICATED_SHARE)
    return Placement(backend, dtype, 0, [], 0, "cuda", gpus, machine.cores, memory)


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


def _on_gpus(config: Config, gpus: list[Gpu], cores: int, model: Model, backend: Backend, dtype: Dtype) -> Placement:
    ranks = config.trainer.ranks
    if ranks and ranks > len(gpus):
        raise InputError(f"trainer.ranks = {ranks}, but each rank needs a GPU and there are {len(gpus)}.")
    count = _parallel(backend, len(gpus) - ranks if ranks else len(gpus) // 2, model)
    ranks = ranks or max(1, len(gpus) - count)
    inference_gpus, trainer_gpus = gpus[:count], gpus[-ranks:]

    width = 2 if dtype == "bfloat16" else 4
    inference_bytes = int(min((gpu.free_bytes for gpu in inference_gpus), default=0) * DEDICATED_SHARE)
    inference_needs = model.parameters * width // max(count, 1) + INFERENCE_OVERHEAD
    trainer_needs = _trainer_bytes(config, model, width, ranks)
    for gpu in gpus:
        needs = {
            "inference": inference_needs * (gpu in inference_gpus),
            "the trainer": trainer_needs * (gpu in trainer_gpus),
        }
        if (spare := gpu.free_bytes - sum(needs.values())) < 0:
            wanted = " and ".join(f"{name} needs about {size / GIB:.1f}" for name, size in needs.items() if size)
            raise InputError(
                f"GPU {gpu.index} has {gpu.free_bytes / GIB:.1f} GiB free, but {wanted}. Choose other GPUs with "
                "CUDA_VISIBLE_DEVICES, use a smaller model, or lower trainer.micro_batch_tokens and max_seq_len."
            )
        if all(needs.values()):
            inference_bytes = inference_needs + spare * 2 // 3  # the rest is a margin for the trainer's estimate
    threads = max(1, cores // (ranks + count + 1))
    return Placement(backend, dtype, ranks, trainer_gpus, threads, "cuda", inference_gpus, threads, inference_bytes)


def _trainer_bytes(config: Config, model: Model, width: int, ranks: int) -> int:
    tokens = max(config.trainer.token_budget("cuda"), config.max_seq_len)
    # Each block's input is kept; one block at a time is recomputed, with about 80 such vectors a token.
    activations = tokens * model.hidden_size * width * (model.layers + 80)
    adapter = 16 * config.lora.r * 28 * model.hidden_size * model.layers  # weights, gradient and moments, in fp32
    return (model.parameters * width + adapter) // ranks + activations + TRAINER_OVERHEAD
