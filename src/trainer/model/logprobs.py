"""From hidden states to the logprobs of sampled tokens, under the distribution that the sampler used."""

from collections.abc import Iterator
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from rl_core.config import Sampling
from rl_core.sizes import CHUNK_LOGITS
from rl_torch.matmul import fp32_logits, linear

NUCLEUS_GUESS = 256  # sorting a whole vocabulary is slow, and top_p nearly always ends within this many tokens


def token_logprobs(
    logits: Tensor, tokens: Tensor, sampling: Sampling, train_entropy: bool = False
) -> tuple[Tensor, Tensor]:
    """Logprobs of `tokens` [n], and the entropy before top_k and top_p, from fp32 `logits` [n, vocabulary]."""
    logprobs = (logits / sampling.temperature).log_softmax(-1)
    seen = logprobs if train_entropy else logprobs.detach()
    entropy = -(seen.exp() * seen.nan_to_num()).sum(-1)
    return _truncate(logprobs, tokens, sampling).gather(1, tokens[:, None])[:, 0], entropy


def chunked_logprobs(
    hidden: Tensor,
    head: nn.Linear,
    model_config: Any,
    tokens: Tensor,
    sampling: Sampling,
    compiled: bool = False,
    train_entropy: bool = False,
) -> tuple[Tensor, Tensor]:
    """`token_logprobs` from `hidden` [n, size] through the head, a chunk of tokens at a time.

    A token's logprob depends on its own hidden state alone. So with a frozen head each chunk's derivative,
    which is as small as `hidden`, is taken at once, and no logits are kept or computed again for the backward pass.
    """
    chunks = -(-len(hidden) // max(1, CHUNK_LOGITS[hidden.device.type] // len(head.weight)))
    scale, cap = _after_the_head(model_config)
    score = _compiled_score() if compiled and not sampling.truncates else _score
    if head.weight.requires_grad and torch.is_grad_enabled():
        settings: dict[str, Any] = {"sampling": sampling, "scale": scale, "cap": cap, "dtype": hidden.dtype}
        scorer = partial(score, **settings, train_entropy=train_entropy)
        found = _TrainedHead.apply(hidden, head.weight, head.bias, tokens, chunks, scorer, scale / sampling.temperature)
        return found[0], found[1] if train_entropy else found[1].detach()
    trained = hidden.requires_grad * (1 + train_entropy)  # how many of the two results get a gradient
    parts = []
    for states, targets in zip(hidden.detach().tensor_split(chunks), tokens.tensor_split(chunks), strict=True):
        chosen, entropy, *descents = score(
            fp32_logits(states, head), targets, sampling, scale, cap, hidden.dtype, train_entropy
        )
        slopes = [linear(descent, head.weight.T) for descent in descents[:trained]]
        parts.append([chosen, entropy, *slopes])
    results = [torch.cat(column) for column in zip(*parts, strict=True)]
    for at, slope in enumerate(results[2:]):  # adds 0, with that derivative
        results[at] = results[at] - ((hidden - hidden.detach()) * slope).sum(-1) * (scale / sampling.temperature)
    return results[0], results[1]


class _TrainedHead(torch.autograd.Function):
    """The head's gradient is a sum over tokens, weighted by the loss. So the backward pass needs the logits again."""

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor, *settings: Any
    ) -> tuple[Tensor, ...]:
        context.save_for_backward(hidden, weight, bias, tokens)
        context.settings = settings
        parts = [scores[:2] for _, scores in _TrainedHead._chunks(hidden, weight, bias, tokens, *settings[:2])]
        return tuple(torch.cat(column) for column in zip(*parts, strict=True))

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, bias, tokens), (chunks, score, factor) = context.saved_tensors, context.settings
        of_hidden, of_weight = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        of_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        for rows, (_, _, *descents) in _TrainedHead._chunks(hidden, weight, bias, tokens, chunks, score):
            of_logits, *more = (
                descent.mul_(-factor * each[rows, None]) for descent, each in zip(descents, upstream, strict=False)
            )
            of_logits = sum(more, of_logits)
            of_hidden[rows] = linear(of_logits, weight.T)
            if weight.dtype == torch.float32:
                of_weight.addmm_(of_logits.T, hidden[rows])
            else:
                of_weight += of_logits.T @ hidden[rows]
            if of_bias is not None:
                of_bias += of_logits.sum(0)
        return of_hidden, of_weight, of_bias, None, None, None, None

    @staticmethod
    def _chunks(
        hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor, chunks: int, score: Any
    ) -> Iterator[tuple[slice, list[Tensor]]]:
        head: Any = SimpleNamespace(weight=weight, bias=bias)
        size = -(-len(hidden) // chunks)
        for rows in (slice(at, at + size) for at in range(0, len(hidden), size)):
            yield rows, score(fp32_logits(hidden[rows].detach(), head), tokens[rows])


def _score(
    logits: Tensor,
    tokens: Tensor,
    sampling: Sampling,
    scale: float,
    cap: float | None,
    dtype: torch.dtype,
    train_entropy: bool,
) -> list[Tensor]:
    """Logprobs, entropies, and minus their derivatives by the logits, short of scale and temperature."""
    if cap:
        logits, scale = (logits * (scale / cap)).tanh(), cap
    factor = scale / sampling.temperature
    logprobs = (logits if factor == 1 else logits * factor).log_softmax(-1)
    descent = logprobs.exp()
    entropy = -torch.linalg.vecdot(descent, logprobs)
    of_entropy = [descent * (logprobs + entropy[:, None])] if train_entropy else []
    if sampling.truncates:
        logprobs = _truncate(logprobs, tokens, sampling)
        descent = logprobs.exp()
    chosen = logprobs.gather(1, tokens[:, None])
    descent.scatter_(1, tokens[:, None], chosen.expm1())
    descents = [(each * (1 - logits**2) if cap else each).to(dtype) for each in (descent, *of_entropy)]
    return [chosen[:, 0], entropy, *descents]


@cache
def _compiled_score() -> Any:
    return torch.compile(_score, dynamic=True)


def _after_the_head(config: Any) -> tuple[float, float | None]:
    """The scale and the cap of Cohere, Granite and Gemma. The start-up check catches any other rule."""
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    return scale, getattr(config, "final_logit_softcapping", None)


def _truncate(logprobs: Tensor, tokens: Tensor, sampling: Sampling) -> Tensor:
    """The sampler renormalises over the tokens that top_k and top_p keep, so we must too, or every ratio is biased."""
    if not sampling.truncates:
        return logprobs
    kept = _kept(logprobs.detach(), sampling.top_k, sampling.top_p)
    # Rounding or lag can push the sampled token out of our set, where its ratio would be 0.
    kept.scatter_(1, tokens[:, None], True)
    return logprobs.masked_fill(~kept, -torch.inf).log_softmax(-1)


def _kept(logprobs: Tensor, top_k: int, top_p: float) -> Tensor:
    if 0 < top_k < logprobs.shape[1]:
        best = logprobs.topk(top_k).values
        if top_p == 1:
            return logprobs >= best[:, -1:]
        probabilities = best.softmax(-1)  # top_p applies to what top_k left
    elif top_p == 1:
        return torch.ones_like(logprobs, dtype=torch.bool)
    elif logprobs.is_cuda:
        return _nucleus_by_bisection(logprobs.exp(), top_p)
    else:
        best = logprobs.topk(min(NUCLEUS_GUESS, logprobs.shape[1])).values
        if (best.exp().sum(-1) < top_p).any():
            best = logprobs.sort(descending=True).values
        probabilities = best.exp()
    last = (probabilities.cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True)
    return logprobs >= best.gather(1, last)


def _nucleus_by_bisection(probabilities: Tensor, top_p: float) -> Tensor:
    """Finds the least probability that is kept, a bit at a time. It neither sorts nor makes the host wait."""
    bits = probabilities.view(torch.int32)  # floats from 0 to 1 take 30 bits, and order as their bits do
    least = torch.zeros_like(bits[:, :1])
    for bit in reversed(range(30)):
        trial = least + 2**bit
        least = trial.where(probabilities.where(bits >= trial, 0).sum(-1, keepdim=True) >= top_p, least)
    return bits >= least
