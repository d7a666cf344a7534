"""How much arithmetic training takes, and how much of it a device can do."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch

from rl_torch.layers import blocks_of
from rl_torch.matmul import linear


@dataclass(frozen=True)
class FlopsModel:
    """Floating-point operations, forward and backward. Recomputation is not counted."""

    per_token: float
    per_sampled_token: float
    per_attended_pair: dict[float, float]  # by the layers' window

    @classmethod
    def of(cls, model: Any) -> Self:
        config, blocks = model.config.get_text_config(), blocks_of(model)
        weights = [weight for block in blocks for weight in block.parameters() if weight.ndim > 1]
        head, active = model.get_output_embeddings().weight, getattr(config, "num_experts_per_tok", 1)
        width = config.num_attention_heads * (getattr(config, "head_dim", 0) or 0) or config.hidden_size
        window = getattr(config, "sliding_window", None) or torch.inf
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(blocks)
        pairs = {torch.inf: 12.0 * width * kinds.count("full_attention")}
        pairs[window] = pairs.get(window, 0) + 12 * width * kinds.count("sliding_attention")
        return cls(
            per_token=sum(
                (weight[0].numel() * active if weight.ndim == 3 else weight.numel()) * (4 + 2 * weight.requires_grad)
                for weight in weights
            ),
            per_sampled_token=(4 + 2 * head.requires_grad) * head.numel(),
            per_attended_pair=pairs,
        )

    def flops(self, spans: Iterable[tuple[int, int]], sampled: int) -> float:
        """Each span is the positions, from start to end, that one sequence puts through the model."""
        total = self.per_sampled_token * sampled
        for start, end in spans:
            total += self.per_token * (end - start)
            for window, flops in self.per_attended_pair.items():
                total += flops * (_pairs(end, window) - _pairs(start, window))
        return total


def _pairs(length: int, window: float) -> float:
    ramp = min(length, window)
    return ramp * (ramp + 1) / 2 + (length - ramp) * ramp


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second in large products, at best: on a GPU, or on one CPU core."""
    on_gpu, threads = device.type == "cuda", torch.get_num_threads()
    size, clock = (8192, time.perf_counter) if on_gpu else (768, time.thread_time)  # a neighbour doesn't count
    square, seconds = torch.randn(size, size, device=device, dtype=dtype), []
    torch.set_num_threads(1)
    for _ in range(20):
        began = clock()
        linear(square, square)[0, 0].item()
        seconds.append(clock() - began)
    torch.set_num_threads(threads)
    return 2 * size**3 / max(min(seconds), 1e-4)
