"""Applies top_k and top_p to a distribution, as the sampler did."""

import torch
from torch import Tensor

from rl_core.config import Sampling

NUCLEUS_GUESS = 256  # sorting a whole vocabulary is slow, and top_p nearly always ends within this many tokens
PROBABILITY_BITS = 30  # floats from 0 to 1 take so many bits, and are ordered as those bits are


def truncate(logprobs: Tensor, tokens: Tensor, sampling: Sampling) -> Tensor:
    """The sampler renormalises over the tokens that top_k and top_p keep, so we must too, or every ratio is biased."""
    if not sampling.truncates:
        return logprobs
    is_kept = _is_kept(logprobs.detach(), sampling.top_k, sampling.top_p)
    # Rounding or staleness can push the sampled token out of our set, where its ratio would be 0.
    is_kept.scatter_(1, tokens[:, None], True)
    return logprobs.masked_fill(~is_kept, -torch.inf).log_softmax(-1)


def _is_kept(logprobs: Tensor, top_k: int, top_p: float) -> Tensor:
    """The input and the result are [tokens, vocabulary]."""
    vocabulary = logprobs.shape[1]
    if 0 < top_k < vocabulary:
        likeliest = logprobs.topk(top_k).values
        if top_p == 1:
            return logprobs >= likeliest[:, -1:]
        return _nucleus(logprobs, likeliest, likeliest.softmax(-1), top_p)  # top_p applies to what top_k has left
    if top_p == 1:
        return torch.ones_like(logprobs, dtype=torch.bool)
    if logprobs.is_cuda:
        return _nucleus_by_bisection(logprobs.exp(), top_p)

    likeliest = logprobs.topk(min(NUCLEUS_GUESS, vocabulary)).values
    if (likeliest.exp().sum(-1) < top_p).any():
        likeliest = logprobs.sort(descending=True).values
    return _nucleus(logprobs, likeliest, likeliest.exp(), top_p)


def _nucleus(logprobs: Tensor, likeliest: Tensor, probabilities: Tensor, top_p: float) -> Tensor:
    """Keeps tokens in the order of `likeliest`, until their `probabilities` add up to top_p."""
    last_kept = (probabilities.cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True)
    return logprobs >= likeliest.gather(1, last_kept)


def _nucleus_by_bisection(probabilities: Tensor, top_p: float) -> Tensor:
    """Finds the least probability that is kept, a bit at a time. It neither sorts nor makes the host wait."""
    bits = probabilities.view(torch.int32)
    threshold = torch.zeros_like(bits[:, :1])
    for bit in reversed(range(PROBABILITY_BITS)):
        higher = threshold + 2**bit
        mass_above = probabilities.where(bits >= higher, 0).sum(-1, keepdim=True)
        threshold = higher.where(mass_above >= top_p, threshold)
    return bits >= threshold
