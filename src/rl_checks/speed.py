"""Measures the speed of the trainer and of the embedded engine alone on one device, with random weights and LoRA."""

import gc
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM

from rl.models.model_info import describe_model
from rl.planning.memory import GIB, MemoryModel
from rl.planning.sizing import size_trainer
from rl_checks import models, reference
from rl_checks.engine import generate, start_engine
from rl_checks.testbed import CheckResult, Testbed
from rl_checks.training import GRPO, start_policy
from rl_core.config import Config
from rl_core.messages import Batch, Group, Rollout, TrainBatch, Turn
from trainer.batching.flops import matmul_rate
from trainer.gradient import accumulate_gradient
from trainer.optimizers.updater import Updater
from trainer.tokens.batch import TokenBatch

AIMS = {"Qwen3-0.6B": 27_000, "Qwen3-4B": 9_400}  # tokens a second on an H100
LORA_RANK = 16
LONG_SEQUENCE = 16384
SAMPLED_GROUPS = 16
SAMPLED_GROUP_SIZE = 8
SAMPLED_TOKENS = 128  # of each rollout
CPU_SHRINKAGE = 32  # without a GPU, lengths and sizes are divided by this
PLAN_TOLERANCE = 0.2  # the share by which the planned memory may differ from what was used

T = TypeVar("T")


class _BatchShape(NamedTuple):
    groups: int
    group_size: int
    prompt_tokens: int
    sampled_tokens: int


class _TrainingSpeed(NamedTuple):
    tokens: int
    seconds: float
    details: str
    memory_as_planned: bool | None  # None without a GPU


def long_sequences(testbed: Testbed, name: str) -> CheckResult:
    length = _scaled(testbed, LONG_SEQUENCE)
    step = _time_training(
        testbed, name, _BatchShape(groups=4, group_size=1, prompt_tokens=1, sampled_tokens=length - 1)
    )
    text = f"{step.tokens / step.seconds:,.0f} tokens/s (aim: {AIMS[name]:,}), {step.details}"
    return CheckResult(text, passed=step.memory_as_planned)


def long_sequences_in_peft(testbed: Testbed, name: str) -> CheckResult:
    model = AutoModelForCausalLM.from_pretrained(testbed.full_size_model(name), dtype=testbed.dtype).to(testbed.device)
    model = get_peft_model(model, LoraConfig(r=LORA_RANK, target_modules="all-linear")).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    sequences = torch.randint(256, (4, 1, _scaled(testbed, LONG_SEQUENCE)), device=testbed.device)

    def step() -> None:
        for ids in sequences:
            model(ids, labels=ids).loss.backward()

    seconds, _ = _time_second_call(testbed, step)
    return CheckResult(f"{sequences.numel() / seconds:,.0f} tokens/s", passed=None)


def shared_prompts(testbed: Testbed, name: str) -> CheckResult:
    """Times groups with long prompts as a prefix tree, and again with each rollout's prompt computed separately."""
    shape = _BatchShape(8, 8, prompt_tokens=_scaled(testbed, 2000), sampled_tokens=_scaled(testbed, 250))
    tree = _time_training(testbed, name, shape)
    flat = _time_training(testbed, name, shape, share_prefixes=False)
    speedup = flat.seconds / tree.seconds
    text = f"{tree.tokens / tree.seconds:,.0f} tokens/s, {speedup:.1f} x flat packing (aim: 3.3), {tree.details}"
    return CheckResult(text, passed=tree.memory_as_planned)


def sampling(testbed: Testbed, name: str) -> CheckResult:
    folder, adapter = _model_with_adapter(testbed, name)
    cache_bytes = _scaled(testbed, 8 * GIB)
    engine, served_adapter = start_engine(folder, adapter, testbed.device, testbed.dtype_name, cache_bytes)

    def sample(prompts: Tensor, tokens: int) -> None:
        generate(engine, served_adapter, prompts.tolist(), tokens)

    return _time_sampling(testbed, sample)


def sampling_in_peft(testbed: Testbed, name: str) -> CheckResult:
    folder, adapter = _model_with_adapter(testbed, name)
    model = reference.load(folder, adapter, testbed.device, testbed.dtype, "sdpa")

    def sample(prompts: Tensor, tokens: int) -> None:
        ids = prompts.to(testbed.device)
        model.generate(ids, pad_token_id=0, do_sample=True, top_k=0, min_new_tokens=tokens, max_new_tokens=tokens)

    return _time_sampling(testbed, sample)


def _model_with_adapter(testbed: Testbed, name: str) -> tuple[Path, Path]:
    folder = testbed.full_size_model(name)
    return folder, models.random_adapter(folder, testbed.new_folder(), seed=0, r=LORA_RANK, alpha=32)


def _time_sampling(testbed: Testbed, sample: Callable[[Tensor, int], None]) -> CheckResult:
    tokens = _scaled(testbed, SAMPLED_TOKENS)

    def sample_new_prompts() -> None:
        prompts = torch.randint(256, (SAMPLED_GROUPS, 100))  # no prefix cache holds these
        sample(prompts.repeat_interleave(SAMPLED_GROUP_SIZE, dim=0), tokens)

    seconds, _ = _time_second_call(testbed, sample_new_prompts)
    return CheckResult(f"{SAMPLED_GROUPS * SAMPLED_GROUP_SIZE * tokens / seconds:,.0f} tokens/s", passed=None)


def _time_training(testbed: Testbed, name: str, shape: _BatchShape, share_prefixes: bool = True) -> _TrainingSpeed:
    """Times a step and its update, at the sizes that a run would choose for a trainer alone on the device."""
    folder = testbed.full_size_model(name)
    batch = TrainBatch.of(_random_batch(shape))
    config = _config_for(folder, shape)
    gc.collect()
    torch.cuda.empty_cache()
    memory = MemoryModel(config, describe_model(config.model, config.max_seq_len), testbed.device, dtype_bytes=2)
    free_bytes = 4 * GIB
    if testbed.on_gpu:
        free_bytes, _ = torch.cuda.mem_get_info()
    sizes = size_trainer(memory, ranks=1, available_bytes=free_bytes)

    policy = start_policy(folder, None, testbed.device, testbed.dtype, sizes.recomputed_blocks, config.lora)
    policy.share_prefixes = share_prefixes
    optimizer = Updater(policy.trained(), config.optimizer)
    peak_rate = matmul_rate(policy.device, policy.dtype)

    def step() -> TokenBatch:
        tokens = TokenBatch.of(batch)
        accumulate_gradient(policy, batch, tokens, [GRPO], config.sampling, sizes.micro_batch_tokens)
        optimizer.update(learning_rate=1e-5)
        return tokens

    seconds, tokens = _time_second_call(testbed, step)
    details = f"MFU {tokens.flops / seconds / peak_rate:.0%}, {sizes.recomputed_blocks} blocks recomputed"
    memory_as_planned = None
    if testbed.on_gpu:
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        used = total_bytes - free_bytes  # this is the peak, since torch's allocator keeps what it has taken
        planned = sum(memory.trainer(sizes, ranks=1).values())
        details += f", {used / GIB:.1f} GiB where {planned / GIB:.1f} were planned"
        memory_as_planned = abs(planned / used - 1) <= PLAN_TOLERANCE
    return _TrainingSpeed(tokens.trained, seconds, details, memory_as_planned)


def _config_for(model_dir: Path, shape: _BatchShape) -> Config:
    settings = {
        "model": str(model_dir),
        "env": [{"id": "none"}],
        "lora": {"r": LORA_RANK},
        "max_seq_len": shape.prompt_tokens + shape.sampled_tokens,
        "batch_size": 8,
        "rollouts_per_example": max(shape.group_size, 2),  # the config refuses groups of one
        "sampling": {"max_tokens": shape.sampled_tokens},
    }
    return Config.model_validate(settings)


def _random_batch(shape: _BatchShape) -> Batch:
    groups = []
    for example in range(shape.groups):
        prompt = torch.randint(256, (shape.prompt_tokens,)).tolist()
        rollouts = []
        for sampled in torch.randint(256, (shape.group_size, shape.sampled_tokens)).tolist():
            turn = Turn(prompt, sampled, [-1.0] * len(sampled), "stop", 0)
            rollouts.append(Rollout([turn], reward=1, advantage=1))
        groups.append(Group("task", example, rollouts))
    return Batch(1, groups)


def _time_second_call(testbed: Testbed, work: Callable[[], T]) -> tuple[float, T]:
    """Returns the seconds and the result of the second of two calls, since the first may compile."""
    for _ in range(2):
        started = time.perf_counter()
        result = work()
        torch.zeros(1, device=testbed.device).item()  # waits until the device has finished
    return time.perf_counter() - started, result


def _scaled(testbed: Testbed, size: int) -> int:
    return size if testbed.on_gpu else size // CPU_SHRINKAGE
