"""The speed of the trainer and of the embedded engine alone on one device, with random weights and LoRA rank 16."""

import gc
import time
from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from rl.models.model_info import describe_model
from rl.planning.memory import GIB, MemoryModel
from rl.planning.sizing import size_trainer
from rl_checks import models, reference
from rl_checks.bench import Bench, Result
from rl_checks.engine import decode, start_engine
from rl_checks.training import GRPO, start_policy
from rl_core.config import Config
from rl_core.messages import Batch, Group, Rollout, TrainBatch, Turn
from trainer.batching.flops import matmul_rate
from trainer.gradient import accumulate_gradient
from trainer.optimizer import AdamW
from trainer.token_batch import TokenBatch

LONG = 16384
AIMS = {"Qwen3-0.6B": 27_000, "Qwen3-4B": 9_400}  # tokens a second on an H100


class Speeds:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._device, self._on_gpu = bench, bench.device, bench.on_gpu
        self._shrink = 1 if self._on_gpu else 32
        self._model = bench.full_size

    def long_sequences(self, name: str) -> Result:
        tokens, seconds, details, fits = self._train(name, groups=4, size=1, prompt=1, sampled=LONG // self._shrink - 1)
        return Result(f"{tokens / seconds:,.0f} tokens/s (aim: {AIMS[name]:,}), {details}", fits)

    def long_sequences_in_peft(self, name: str) -> Result:
        model = AutoModelForCausalLM.from_pretrained(self._model(name), dtype=self._bench.dtype).to(self._device)
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).train()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        rows = torch.randint(256, (4, 1, LONG // self._shrink), device=self._device)
        seconds, _ = self._time(lambda: [model(row, labels=row).loss.backward() for row in rows])
        return Result(f"{rows.numel() / seconds:,.0f} tokens/s", None)

    def groups(self, name: str) -> Result:
        shape: dict[str, Any] = {"groups": 8, "size": 8, "prompt": 2000 // self._shrink, "sampled": 250 // self._shrink}
        tokens, tree, details, fits = self._train(name, **shape)
        flat = self._train(name, **shape, share_prefixes=False)[1]
        return Result(f"{tokens / tree:,.0f} tokens/s, {flat / tree:.1f} x flat packing (aim: 3.3), {details}", fits)

    def sampling(self, name: str, plain: bool) -> Result:
        folder, tokens = self._model(name), 128 // self._shrink
        adapter = models.random_adapter(folder, self._bench.new_folder(), seed=0, r=16, alpha=32)
        if plain:
            model = reference.load(folder, adapter, self._device, self._bench.dtype, "sdpa")
            settings = {"do_sample": True, "top_k": 0, "min_new_tokens": tokens, "max_new_tokens": tokens}
        else:
            engine, weights = start_engine(folder, adapter, self._device, self._bench.dtype_name, 2**33 // self._shrink)

        def sample() -> Any:
            prompts = torch.randint(256, (16, 100)).repeat_interleave(8, dim=0)  # new ones, which no cache holds
            if plain:
                return model.generate(prompts.to(self._device), pad_token_id=0, **settings)
            return decode(engine, weights, prompts.tolist(), tokens)

        return Result(f"{128 * tokens / self._time(sample)[0]:,.0f} tokens/s", None)

    def _train(
        self, name: str, groups: int, size: int, prompt: int, sampled: int, share_prefixes: bool = True
    ) -> tuple[int, float, str, bool | None]:
        """Whole updates, with the sizes that a run would choose for a device of its own."""
        folder, batch = self._model(name), TrainBatch.of(_batch(groups, size, prompt, sampled))
        settings = {"model": str(folder), "env": [{"id": "none"}], "lora": {"r": 16}, "max_seq_len": prompt + sampled}
        rollouts = {"batch_size": 8, "rollouts_per_example": max(size, 2), "sampling": {"max_tokens": sampled}}
        config = Config.model_validate(settings | rollouts)
        gc.collect()
        torch.cuda.empty_cache()
        memory = MemoryModel(config, describe_model(config.model, config.max_seq_len), self._device, 2)
        sizes = size_trainer(memory, 1, torch.cuda.mem_get_info()[0] if self._on_gpu else 4 * GIB)
        policy = start_policy(folder, None, self._device, self._bench.dtype, sizes.recomputed_blocks, config.lora)
        policy.share_prefixes = share_prefixes
        optimizer, rate = AdamW(policy.trained().values(), config.optimizer), matmul_rate(policy.device, policy.dtype)

        def step() -> TokenBatch:
            tokens = TokenBatch.of(batch)
            accumulate_gradient(policy, batch, tokens, GRPO, config.sampling, sizes.micro_batch_tokens)
            optimizer.update(config.learning_rate)
            return tokens

        seconds, tokens = self._time(step)
        details, fits = f"MFU {tokens.flops / seconds / rate:.0%}, {sizes.recomputed_blocks} blocks recomputed", None
        if self._on_gpu:  # torch's allocator keeps its peak
            (free, total), planned = torch.cuda.mem_get_info(), sum(memory.trainer(sizes, 1).values())
            details += f", {(total - free) / GIB:.1f} GiB where {planned / GIB:.1f} were planned"
            fits = abs(planned / (total - free) - 1) <= 0.2
        return tokens.trained, seconds, details, fits

    def _time(self, work: Callable[[], Any]) -> tuple[float, Any]:
        """Times the second of two calls, since the first may compile."""
        for _ in range(2):
            began, result = time.perf_counter(), work()
            torch.zeros(1, device=self._device).item()
        return time.perf_counter() - began, result


def _batch(groups: int, size: int, prompt: int, sampled: int) -> Batch:
    def group(number: int) -> Group:
        ids = torch.randint(256, (prompt,)).tolist()
        rows = torch.randint(256, (size, sampled)).tolist()
        turns = [Turn(ids, row, [-1.0] * sampled, "stop", 0) for row in rows]
        return Group("task", number, [Rollout([turn], reward=1, advantage=1) for turn in turns])

    return Batch(1, [group(number) for number in range(groups)])
