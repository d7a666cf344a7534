"""From hidden states to the logprobs of sampled tokens, under the distribution that the sampler used."""

from typing import Any

import torch
from torch import Tensor, nn

from rl_core.config import Sampling

CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**26}  # how many logits exist at once
NUCLEUS_GUESS = 256  # sorting a whole vocabulary is slow, and top_p nearly always ends within this many tokens


def token_logprobs(logits: Tensor, tokens: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Logprobs of `tokens` [n], and the entropy before top_k and top_p, from fp32 `logits` [n, vocabulary].

    The sampler renormalises over the tokens that top_k and top_p keep, so we must too, or every ratio is biased.
    """
    logprobs = (logits / sampling.temperature).log_softmax(-1)
    with torch.no_grad():
        entropy = -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)
    chosen = logprobs.gather(1, tokens[:, None])[:, 0]
    if sampling.top_k <= 0 and sampling.top_p == 1:
        return chosen, entropy
    kept = logprobs >= _lowest_kept(logprobs.detach(), sampling.top_k, sampling.top_p)
    # Rounding or lag can push the sampled token out of our set, where its ratio would be 0.
    kept.scatter_(1, tokens[:, None], True)
    return chosen - logprobs.masked_fill(~kept, -torch.inf).logsumexp(-1), entropy


def _lowest_kept(logprobs: Tensor, top_k: int, top_p: float) -> Tensor:
    if 0 < top_k < logprobs.shape[1]:
        best = logprobs.topk(top_k).values
        if top_p == 1:
            return best[:, -1:]
        probabilities = best.softmax(-1)  # top_p applies to what top_k left
    elif top_p == 1:
        return logprobs.amin(-1, keepdim=True)
    else:
        best = logprobs.topk(min(NUCLEUS_GUESS, logprobs.shape[1])).values
        if (best.exp().sum(-1) < top_p).any():
            best = logprobs.sort(descending=True).values
        probabilities = best.exp()
    last = (probabilities.cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True)
    return best.gather(1, last)


def chunked_logprobs(
    hidden: Tensor, head: nn.Linear, model_config: Any, tokens: Tensor, sampling: Sampling
) -> tuple[Tensor, Tensor]:
    """`token_logprobs` from `hidden` [n, size] through a frozen head, a chunk of tokens at a time.

    A token's logprob depends on its own hidden state alone. So each chunk's derivative, which is as small as
    `hidden`, is taken at once, and no logits are kept or computed again for the backward pass.
    """
    size = max(1, CHUNK_LOGITS[hidden.device.type] // len(head.weight))
    logprobs, entropies, slopes = [], [], []
    for states, targets in zip(hidden.detach().split(size), tokens.split(size), strict=True):
        logits = _project(states, head).requires_grad_(hidden.requires_grad)
        chunk, entropy = token_logprobs(_rescale(logits, model_config), targets, sampling)
        if hidden.requires_grad:
            slopes.append(torch.autograd.grad(chunk.sum(), logits)[0].to(head.weight.dtype) @ head.weight)
        logprobs.append(chunk.detach())
        entropies.append(entropy)
    result = torch.cat(logprobs)
    if hidden.requires_grad:
        result = result + ((hidden - hidden.detach()) * torch.cat(slopes)).sum(-1)  # adds 0, with that derivative
    return result, torch.cat(entropies)


def _project(states: Tensor, head: nn.Linear) -> Tensor:
    if states.is_cuda and states.dtype != torch.float32:
        logits = torch.mm(states, head.weight.T, out_dtype=torch.float32)
    else:
        logits = (states @ head.weight.T).float()
    return logits if head.bias is None else logits + head.bias


def _rescale(logits: Tensor, config: Any) -> Tensor:
    """What Cohere, Granite and Gemma do after their heads. The start-up check catches any other rule."""
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if scale != 1:
        logits = logits * scale
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = (logits / cap).tanh() * cap
    return logits
