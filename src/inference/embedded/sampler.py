"""Draws one token from each row of logits, by vLLM's rules: temperature, then top_k, then top_p."""

import torch
from torch import Tensor

# Sorting a whole vocabulary is slow, and top_p nearly always ends within this many tokens.
LIKELY = 256


def sample(logits: Tensor, temperature: float, top_k: int, top_p: float, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens and their logprobs under the distribution sampled. A row's token depends on its own uniform alone."""
    logits = logits.float()  # [rows, vocabulary], ours to overwrite
    if temperature not in (0, 1):
        logits /= temperature
    if 0 < top_k < logits.shape[1]:
        logits.masked_fill_(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        logits.masked_fill_(logits < _nucleus_floor(logits, top_p), -torch.inf)
    probabilities = logits.softmax(-1)
    tokens = _draw(probabilities, uniforms) if temperature else probabilities.argmax(-1, keepdim=True)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()


def _draw(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    cumulative = probabilities.cumsum(-1)
    drawn = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    possible = probabilities.gather(1, drawn.clamp_(max=probabilities.shape[1] - 1)) > 0
    # Rounding can land on a dropped token.
    return drawn if possible.all() else drawn.where(possible, probabilities.argmax(-1, keepdim=True))


def _nucleus_floor(logits: Tensor, top_p: float) -> Tensor:
    total = logits.logsumexp(-1, keepdim=True)
    for count in (min(LIKELY, logits.shape[1]), logits.shape[1]):
        best = logits.topk(count).values
        mass = (best - total).exp().cumsum(-1)
        if (mass[:, -1] >= top_p).all():
            break
    return best.gather(1, (mass < top_p).sum(-1, keepdim=True).clamp(max=count - 1))
