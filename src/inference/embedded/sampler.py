"""Draws one token from each row of logits, by vLLM's rules: temperature, then top_k, then top_p."""

import torch
from torch import Tensor

# Sorting a whole vocabulary is slow, and top_p nearly always ends within this many tokens.
USUAL_NUCLEUS_SIZE = 256


def sample(logits: Tensor, temperature: float, top_k: int, top_p: float, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row's token, and its logprob under the distribution that was sampled. It may overwrite `logits`.

    `uniforms` has one random number in [0, 1) for each row. A row's token depends on no other row's number.
    """
    logits = logits.float()  # [rows, vocabulary]
    greedy = temperature == 0
    if not greedy and temperature != 1:
        logits /= temperature
    if 0 < top_k < logits.shape[1]:
        kth_largest = logits.topk(top_k).values[:, -1:]
        logits.masked_fill_(logits < kth_largest, -torch.inf)
    if top_p < 1:
        logits.masked_fill_(logits < _least_logit_in_nucleus(logits, top_p), -torch.inf)

    probabilities = logits.softmax(-1)
    tokens = probabilities.argmax(-1, keepdim=True) if greedy else _draw(probabilities, uniforms)  # [rows, 1]
    logprobs = probabilities.gather(1, tokens)[:, 0].log()
    return tokens[:, 0], logprobs


def _draw(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Returns the token at which each row's cumulative probability passes its uniform number, as [rows, 1]."""
    cumulative = probabilities.cumsum(-1)
    thresholds = uniforms[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, thresholds, right=True)
    tokens.clamp_(max=probabilities.shape[1] - 1)

    # Rounding can land on a token that top_k or top_p has dropped. The likeliest token then takes its place.
    possible = probabilities.gather(1, tokens) > 0
    if possible.all():
        return tokens
    return torch.where(possible, tokens, probabilities.argmax(-1, keepdim=True))


def _least_logit_in_nucleus(logits: Tensor, top_p: float) -> Tensor:
    """Returns, as [rows, 1], the logit of the token with which the likeliest tokens reach a mass of `top_p`."""
    vocabulary = logits.shape[1]
    log_total = logits.logsumexp(-1, keepdim=True)
    for count in (min(USUAL_NUCLEUS_SIZE, vocabulary), vocabulary):
        largest = logits.topk(count).values  # [rows, count], in descending order
        mass = (largest - log_total).exp().cumsum(-1)
        if (mass[:, -1] >= top_p).all():
            break
    last_in_nucleus = (mass < top_p).sum(-1, keepdim=True).clamp(max=count - 1)
    return largest.gather(1, last_in_nucleus)
