"""Loads a transformers model for decoding."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

ATTENTION = "tercet_decoding"


def load_model(model_dir: str, device: str, dtype: str) -> Any:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans afresh for every length, and ours change with each token
    model = AutoModelForCausalLM.from_pretrained(model_dir, dtype=getattr(torch, dtype)).to(device).eval()
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # SDPA would drop the cap
    elif model.config._attn_implementation == "sdpa" and model._supports_attention_backend:
        model.set_attn_implementation(ATTENTION)
    if device == "cuda" and dtype == "bfloat16":
        head = model.get_output_embeddings()
        head.forward = lambda hidden: _fp32_logits(head, hidden)
    return model


def _fp32_logits(head: nn.Linear, hidden: Tensor) -> Tensor:
    """As in the trainer. In bf16, logits near 20 would be rounded to steps of 0.125."""
    logits = torch.mm(hidden.flatten(0, -2), head.weight.T, out_dtype=torch.float32).unflatten(0, hidden.shape[:-1])
    return logits if head.bias is None else logits + head.bias


def _attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any) -> Any:
    rows, heads, tokens, size = query.shape
    if tokens > 1:
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    # Heads that share keys are treated as several queries, which spares a copy of the cache for each.
    query = query.reshape(rows, key.shape[1], -1, size)
    output = nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=kwargs.get("scaling"))
    return output.reshape(rows, 1, heads, -1), None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)
