"""Estimates a step's time from the model's shape and the devices' published peak rates. Nothing is measured."""

import re
from dataclasses import dataclass

from rl.models.model_info import ModelInfo
from rl.planning.devices import Gpu
from rl.planning.memory import GIB, MemoryModel
from rl.planning.placement import Placement
from rl_core.config import Config


@dataclass(frozen=True)
class PeakRates:
    flops: float  # a second, in dense 16-bit products
    bandwidth: float  # bytes read a second


# Each key is a part of a GPU's name. The first that matches counts.
GPU_RATES = {
    "B200": PeakRates(2250e12, 8000e9),
    "H200": PeakRates(989e12, 4800e9),
    "H100": PeakRates(989e12, 3350e9),
    "A100": PeakRates(312e12, 1935e9),
    "L40": PeakRates(362e12, 864e9),
    "5090": PeakRates(209e12, 1792e9),
    "4090": PeakRates(165e12, 1008e9),
    "3090": PeakRates(71e12, 936e9),
    "A10": PeakRates(125e12, 600e9),
    "L4": PeakRates(121e12, 300e9),
    "T4": PeakRates(65e12, 320e9),
}
CPU_CORE_RATES = PeakRates(80e9, 10e9)  # in fp32, in which a CPU multiplies
EFFICIENCY = 0.45  # the share of a peak rate that a pass reaches
FP32_SLOWDOWN = 8  # on a GPU, without its tensor cores
FLOPS_PER_PARAMETER = 2  # for each token of a forward pass
REPLY_SHARE = 0.4  # of max_tokens, on average
PROMPT_TOKENS = 150
MAX_TOKENS_PER_SECOND = 18_000  # that one replica's HTTP server can return
# For each byte of weights: vLLM's sleep and wake take 12.8 s for Qwen3-8B, by its makers, and the trainer copies once.
HANDOVER_SECONDS_PER_BYTE = 12.8 / 16.4e9 + 1 / 10e9


@dataclass(frozen=True)
class StepTime:
    seconds: float
    most_seconds: float  # if every group gets its extra rollouts
    reply_tokens: int  # that it assumes
    device: str  # whose rates it takes
    handover_seconds: float = 0.0  # of `seconds`, if the services take turns


def estimate(config: Config, model: ModelInfo, training: Placement, serving: Placement) -> StepTime:
    """Returns a step's time. `training` and `serving` are one placement, unless the services are on other machines."""
    trainer_machines, inference_machines = config.machines or (1, 1)
    longest_reply = min(config.sampling.max_tokens, config.max_seq_len)
    reply_tokens = max(1, int(longest_reply * REPLY_SHARE))

    training_seconds = _training_seconds(config, model, training, trainer_machines, reply_tokens)
    sampling_seconds = 0.0
    if serving.replicas:
        sampling_seconds = _sampling_seconds(config, model, serving, inference_machines, reply_tokens)
    take_turns = training.shares_a_gpu or config.max_staleness == 0
    seconds = training_seconds + sampling_seconds if take_turns else max(training_seconds, sampling_seconds)

    device = f"NVIDIA's {_nearest_known_gpu(training.trainer_gpus[0])}" if training.trainer_gpus else "a typical CPU"
    most_seconds = seconds * (1 + config.extra_rollouts / config.rollouts_per_example)
    handover = 0.0
    if training.sizes.takes_turns and training.trainer_gpus:
        handover = training.needs["inference"]["weights"] * HANDOVER_SECONDS_PER_BYTE
    return StepTime(seconds + handover, most_seconds + handover, reply_tokens, device, handover)


def _training_seconds(
    config: Config, model: ModelInfo, placement: Placement, machines: int, reply_tokens: int
) -> float:
    prompts = config.batch_size if config.is_sft else config.groups_per_batch  # a group's prompt runs once
    prompt_tokens = min(PROMPT_TOKENS, config.max_seq_len - reply_tokens)
    tokens = config.batch_size * reply_tokens + prompts * prompt_tokens

    tuning = MemoryModel.of(config, model, bool(placement.trainer_gpus), placement.dtype).tuning
    passes = tuning.passes_per_token + placement.sizes.recomputed_blocks / model.layers
    flops = FLOPS_PER_PARAMETER * model.active_parameters * tokens * passes * config.optimizer.updates_per_step
    rates = _peak_rates(placement.trainer_gpus, placement.trainer_threads, placement.dtype)
    return flops / (rates.flops * EFFICIENCY * placement.ranks * machines)


def _sampling_seconds(
    config: Config, model: ModelInfo, placement: Placement, machines: int, reply_tokens: int
) -> float:
    """Returns one replica's time. A decoding pass reads the weights once, however many rollouts it serves."""
    memory = MemoryModel.of(config, model, bool(placement.inference_gpus), placement.dtype)
    replicas = max(placement.replicas * machines, 1)
    tokens = config.batch_size * reply_tokens / replicas
    rollouts = tokens / reply_tokens

    rollout_bytes = memory.kv_cache_bytes(PROMPT_TOKENS + reply_tokens // 2)  # halfway through its reply
    cached_rollouts = placement.sizes.cache_bytes * placement.tensor_parallel / rollout_bytes
    rollouts_per_pass = max(1, min(placement.sizes.requests, rollouts, cached_rollouts))
    passes = tokens / rollouts_per_pass
    bytes_read = passes * model.parameters * memory.dtype_bytes + tokens * rollout_bytes
    flops = FLOPS_PER_PARAMETER * model.active_parameters * tokens

    rates = _peak_rates(placement.inference_gpus, placement.inference_threads, placement.dtype)
    seconds_at_peak = max(bytes_read / rates.bandwidth, flops / rates.flops)
    return max(seconds_at_peak / EFFICIENCY / placement.tensor_parallel, tokens / MAX_TOKENS_PER_SECOND)


def _peak_rates(gpus: list[Gpu], threads: int, dtype: str) -> PeakRates:
    """Returns the rates of one of the GPUs, or without any, of that many CPU threads."""
    if not gpus:
        return PeakRates(CPU_CORE_RATES.flops * threads, CPU_CORE_RATES.bandwidth * threads)
    rates = GPU_RATES[_nearest_known_gpu(gpus[0])]
    if dtype == "float32":
        return PeakRates(rates.flops / FP32_SLOWDOWN, rates.bandwidth)
    return rates


def _nearest_known_gpu(gpu: Gpu) -> str:
    for name in GPU_RATES:
        if re.search(rf"\b{name}(?!\d)", gpu.name):  # so that "A10" does not match an A100
            return name
    return "H100" if gpu.total_bytes > 60 * GIB else "4090"
