"""Estimates how much arithmetic training takes, and measures how much of it a device can do."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from rl_torch.layers import blocks_of
from rl_torch.matmul import linear


class Span(NamedTuple):
    """The positions that one sequence puts through the model. Those before `start` are shared with another."""

    start: int
    end: int


@dataclass(frozen=True)
class FlopsModel:
    """Counts floating-point operations, forward and backward. Activation checkpointing is not counted."""

    per_token: float  # in the blocks' matrices
    per_sampled_token: float  # in the head
    per_attended_pair: dict[float, float]  # by the layers' window, which is infinite for full attention

    @classmethod
    def of(cls, model: Any) -> Self:
        config = model.config.get_text_config()
        blocks = blocks_of(model)

        per_token = 0
        for block in blocks:
            for weight in block.parameters():
                if weight.ndim == 3:  # stacked experts, of which a token uses a few
                    used = weight[0].numel() * getattr(config, "num_experts_per_tok", 1)
                    per_token += used * _flops_per_weight(weight)
                elif not weight.is_floating_point():  # 4-bit weights, two to a byte
                    per_token += 2 * weight.nbytes * _flops_per_weight(weight)
                elif weight.ndim > 1:
                    per_token += weight.numel() * _flops_per_weight(weight)

        head_dim = getattr(config, "head_dim", None)
        width = config.num_attention_heads * head_dim if head_dim else config.hidden_size
        per_pair_and_layer = 12.0 * width
        layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * len(blocks)
        window = getattr(config, "sliding_window", None) or math.inf
        per_pair = {math.inf: per_pair_and_layer * layer_types.count("full_attention")}
        per_pair[window] = per_pair.get(window, 0) + per_pair_and_layer * layer_types.count("sliding_attention")

        head = model.get_output_embeddings().weight
        return cls(per_token, head.numel() * _flops_per_weight(head), per_pair)

    def flops(self, spans: Iterable[Span], sampled: int) -> float:
        total = self.per_sampled_token * sampled
        for start, end in spans:
            total += self.per_token * (end - start)
            for window, per_pair in self.per_attended_pair.items():
                total += per_pair * (_attended_pairs(end, window) - _attended_pairs(start, window))
        return total


def _flops_per_weight(weight: Tensor) -> int:
    """A token costs two operations forward, two for the input's gradient, and two more if the weight trains."""
    return 6 if weight.requires_grad else 4


def _attended_pairs(length: int, window: float) -> float:
    """Counts the pairs of a query and a key in causal attention. Past the window, each query adds a fixed number."""
    ramp = min(length, window)
    return ramp * (ramp + 1) / 2 + (length - ramp) * ramp


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Measures the most operations a second in large products: on a GPU, or on one CPU core."""
    on_gpu = device.type == "cuda"
    size = 8192 if on_gpu else 768
    clock = time.perf_counter if on_gpu else time.thread_time  # which leaves out the time that a neighbour takes
    square = torch.randn(size, size, device=device, dtype=dtype)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    seconds = []
    for _ in range(20):
        began = clock()
        linear(square, square)[0, 0].item()  # reading a value waits for the GPU
        seconds.append(clock() - began)
    torch.set_num_threads(threads)
    return 2 * size**3 / max(min(seconds), 1e-4)
