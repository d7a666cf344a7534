"""A rough time for one step, from the model's shape and the devices' published peak rates. Nothing is measured."""

import re
from dataclasses import dataclass

from rl.models.model_info import ModelInfo
from rl.planning.devices import Gpu
from rl.planning.memory import GIB, MemoryModel
from rl.planning.placement import Placement
from rl_core.config import Config


@dataclass(frozen=True)
class Rates:
    flops: float  # a second, in dense 16-bit products
    bytes: float  # read a second


# By a part of the GPU's name. The first that matches counts.
GPUS = {
    "B200": Rates(2250e12, 8000e9),
    "H200": Rates(989e12, 4800e9),
    "H100": Rates(989e12, 3350e9),
    "A100": Rates(312e12, 1935e9),
    "L40": Rates(362e12, 864e9),
    "5090": Rates(209e12, 1792e9),
    "4090": Rates(165e12, 1008e9),
    "3090": Rates(71e12, 936e9),
    "A10": Rates(125e12, 600e9),
    "L4": Rates(121e12, 300e9),
    "T4": Rates(65e12, 320e9),
}
CPU_CORE = Rates(80e9, 10e9)  # in fp32, in which a CPU multiplies
EFFICIENCY = 0.45  # the share of a peak rate that a pass reaches
FP32_SLOWDOWN = 8  # on a GPU, without its tensor cores
REPLY_SHARE = 0.4  # of max_tokens, on average
PROMPT_TOKENS = 150
MOST_TOKENS_A_SECOND = 18_000  # that one replica's HTTP server can return


@dataclass(frozen=True)
class StepTime:
    seconds: float
    reply_tokens: int  # that it assumes
    device: str  # whose rates it takes


def estimate(config: Config, model: ModelInfo, training: Placement, serving: Placement) -> StepTime:
    """`training` and `serving` are the same placement, unless the services have machines of their own."""
    trainers, servers = config.machines or (1, 1)
    reply = max(1, int(min(config.sampling.max_tokens, config.max_seq_len) * REPLY_SHARE))
    prompts = config.batch_size if config.is_sft else config.groups_per_batch
    tokens = config.batch_size * reply + prompts * min(PROMPT_TOKENS, config.max_seq_len - reply)

    device, rates = _rates(training.trainer_gpus, training.trainer_threads, training.dtype)
    passes = (2 if config.lora.enabled else 3) + training.sizes.recomputed_blocks / model.layers
    flops = 2 * model.active_parameters * tokens * passes * config.optimizer.updates_per_step
    train = flops / (rates.flops * EFFICIENCY * training.ranks * trainers)
    sample = _sampling_seconds(config, model, serving, serving.replicas * servers, reply) if serving.replicas else 0
    take_turns = training.shares_a_gpu or not config.max_staleness
    return StepTime(train + sample if take_turns else max(train, sample), reply, device)


def _sampling_seconds(config: Config, model: ModelInfo, placement: Placement, replicas: int, reply: int) -> float:
    """Each decoding pass reads the weights and the KV cache once, however many rollouts it serves."""
    rates = _rates(placement.inference_gpus, placement.inference_threads, placement.dtype)[1]
    memory = MemoryModel.of(config, model, bool(placement.inference_gpus), placement.dtype)
    tokens = config.batch_size * reply / max(replicas, 1)
    cache_a_rollout = memory.cache(PROMPT_TOKENS + reply // 2)
    room = placement.sizes.cache_bytes * placement.tensor_parallel
    at_once = max(1, min(placement.sizes.requests, tokens / reply, room / cache_a_rollout))
    read = tokens / at_once * model.parameters * memory.width + tokens * cache_a_rollout
    seconds = max(read / rates.bytes, 2 * model.active_parameters * tokens / rates.flops)
    return max(seconds / EFFICIENCY / placement.tensor_parallel, tokens / MOST_TOKENS_A_SECOND)


def _rates(gpus: list[Gpu], threads: int, dtype: str) -> tuple[str, Rates]:
    if not gpus:
        return "a typical CPU", Rates(CPU_CORE.flops * threads, CPU_CORE.bytes * threads)
    alike = "H100" if gpus[0].total_bytes > 60 * GIB else "4090"
    name = next((name for name in GPUS if re.search(rf"\b{name}(?!\d)", gpus[0].name)), alike)
    rates = GPUS[name]
    return f"NVIDIA's {name}", Rates(rates.flops / (FP32_SLOWDOWN if dtype == "float32" else 1), rates.bytes)
