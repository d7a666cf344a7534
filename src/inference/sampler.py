"""Draws one token from each row of logits, by vLLM's rules: temperature, then top_k, then top_p."""

import torch
from torch import Tensor

# Sorting a whole vocabulary is slow, and top_p nearly always ends within this many tokens.
LIKELY = 256


def sample(logits: Tensor, temperature: float, top_k: int, top_p: float, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens and their logprobs under the distribution sampled. A row's token depends on its own uniform alone."""
    logits = logits.float() / (temperature or 1.0)  # [rows, vocabulary]
    if 0 < top_k < logits.shape[1]:
        logits.masked_fill_(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        logits.masked_fill_(logits < _nucleus_floor(logits, top_p), -torch.inf)
    logprobs = logits.log_softmax(-1)
    tokens = likeliest = logprobs.argmax(-1, keepdim=True)
    if temperature:
        cumulative = logprobs.exp().cumsum(-1)
        drawn = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
        drawn.clamp_(max=logits.shape[1] - 1)
        tokens = drawn.where(logprobs.gather(1, drawn).isfinite(), likeliest)  # rounding can land on a dropped token
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def _nucleus_floor(logits: Tensor, top_p: float) -> Tensor:
    total = logits.logsumexp(-1, keepdim=True)
    for count in (min(LIKELY, logits.shape[1]), logits.shape[1]):
        best = logits.topk(count).values
        mass = (best - total).exp().cumsum(-1)
        if (mass[:, -1] >= top_p).all():
            break
    return best.gather(1, (mass < top_p).sum(-1, keepdim=True).clamp(max=count - 1))
