"""Attention over sequences packed end to end in one row. Its cost follows the sequences, not the square of the row."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

PACKED = "tercet_packed"


def can_pack(model: Any) -> bool:
    """Whether attention is the only way that one position reaches another, and of a kind that we implement."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    return (
        model._supports_attention_backend
        and model.config._attn_implementation == "sdpa"
        and kinds <= {"full_attention", "sliding_attention"}
    )


def _packed_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, size]
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    packed_lengths: list[int] | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    outputs = []
    for q, k, v in zip(*(part.split(packed_lengths or part.shape[2], 2) for part in (query, key, value)), strict=True):
        window = None
        if sliding_window and q.shape[2] > sliding_window:
            window = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device)
            window = window.tril().triu(1 - sliding_window)
        if window is not None or q.dtype == torch.float32:
            # On CUDA only the flash kernel shares keys among heads, and it takes neither a mask nor fp32.
            k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
        output = nn.functional.scaled_dot_product_attention(
            q, k, v, window, is_causal=window is None, scale=scaling, enable_gqa=q.shape[1] != k.shape[1]
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1), None


AttentionInterface.register(PACKED, _packed_attention)
