"""Turns hidden states into the logprobs of sampled tokens, under the distribution that the sampler used.

`token_logprobs` is the plain way, and defines the result. `chunked_logprobs` gives the same without ever holding
the logits of a whole micro-batch, which can be larger than the model. For that it writes the derivative out by hand.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from rl_core.config import Sampling
from rl_core.model import families
from rl_core.sizes import CHUNK_LOGITS
from rl_torch.layers import text_config_of
from rl_torch.matmul import fp32_logits, linear
from trainer.model.truncation import truncate


@dataclass(frozen=True)
class LogitTransform:
    """Says how a model scales and caps the output of its head. The start-up check catches any other rule."""

    scale: float = 1
    cap: float | None = None

    @classmethod
    def of(cls, model: Any) -> Self:
        text_config = text_config_of(model)
        return cls(families.logit_scale(text_config), families.logit_cap(text_config))


class _Scores(NamedTuple):
    """Holds the results for one chunk of tokens. The gradients are by the logits, short of scale and temperature."""

    logprobs: Tensor  # [chunk]
    entropy: Tensor  # [chunk]
    minus_logprob_grad: Tensor  # [chunk, vocabulary]
    minus_entropy_grad: Tensor | None  # [chunk, vocabulary], if the entropy is trained


Scorer = Callable[[Tensor, Tensor], _Scores]  # it takes a chunk's logits and its sampled tokens


def token_logprobs(
    logits: Tensor, tokens: Tensor, sampling: Sampling, train_entropy: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns the logprobs of `tokens` [n], and the entropy before top_k and top_p, from `logits` [n, vocabulary]."""
    logprobs = (logits / sampling.temperature).log_softmax(-1)
    for_entropy = logprobs if train_entropy else logprobs.detach()
    entropy = -(for_entropy.exp() * for_entropy.nan_to_num()).sum(-1)
    return truncate(logprobs, tokens, sampling).gather(1, tokens[:, None])[:, 0], entropy


def chunked_logprobs(
    hidden: Tensor,
    head: nn.Linear,
    transform: LogitTransform,
    tokens: Tensor,
    sampling: Sampling,
    compiled: bool = False,
    train_entropy: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns what `token_logprobs` would, from `hidden` [n, hidden size], a chunk of tokens at a time."""
    tokens_per_chunk = max(1, CHUNK_LOGITS[hidden.device.type] // len(head.weight))
    chunks = math.ceil(len(hidden) / tokens_per_chunk)
    score = _compiled_score() if compiled and not sampling.truncates else _score
    dtype = hidden.dtype

    def scorer(logits: Tensor, sampled: Tensor) -> _Scores:
        return _Scores(*score(logits, sampled, sampling, transform.scale, transform.cap, dtype, train_entropy))

    grad_factor = transform.scale / sampling.temperature
    if not (head.weight.requires_grad and torch.is_grad_enabled()):
        return _through_frozen_head(hidden, head, tokens, chunks, scorer, grad_factor)
    logprobs, entropy = _TrainedHead.apply(hidden, head.weight, head.bias, tokens, chunks, scorer, grad_factor)
    return logprobs, entropy if train_entropy else entropy.detach()


def _through_frozen_head(
    hidden: Tensor, head: nn.Linear, tokens: Tensor, chunks: int, scorer: Scorer, grad_factor: float
) -> tuple[Tensor, Tensor]:
    """A token's logprob depends on its own hidden state alone, so its gradient is as small as that state.

    It is taken at once. Then no logits are kept, or computed again, for the backward pass.
    """
    logprob_chunks, entropy_chunks = [], []
    logprob_grads, entropy_grads = [], []  # minus the gradients by `hidden`
    for states, sampled in zip(hidden.detach().tensor_split(chunks), tokens.tensor_split(chunks), strict=True):
        scores = scorer(fp32_logits(states, head), sampled)
        logprob_chunks.append(scores.logprobs)
        entropy_chunks.append(scores.entropy)
        if hidden.requires_grad:
            logprob_grads.append(linear(scores.minus_logprob_grad, head.weight.T))
            if scores.minus_entropy_grad is not None:
                entropy_grads.append(linear(scores.minus_entropy_grad, head.weight.T))

    def join(value_chunks: list[Tensor], minus_grads: list[Tensor]) -> Tensor:
        values = torch.cat(value_chunks)
        if not minus_grads:
            return values
        zero = hidden - hidden.detach()  # it adds nothing, but gives autograd the gradient that we have computed
        return values - (zero * torch.cat(minus_grads)).sum(-1) * grad_factor

    return join(logprob_chunks, logprob_grads), join(entropy_chunks, entropy_grads)


class _TrainedHead(torch.autograd.Function):
    """The head's gradient is a sum over tokens, weighted by the loss. So the backward pass needs the logits again."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor,
        chunks: int,
        scorer: Scorer,
        grad_factor: float,
    ) -> tuple[Tensor, Tensor]:
        context.save_for_backward(hidden, weight, bias, tokens)
        context.settings = chunks, scorer, grad_factor
        logprobs, entropy = [], []
        for _, scores in _score_chunks(hidden, weight, bias, tokens, chunks, scorer):
            logprobs.append(scores.logprobs)
            entropy.append(scores.entropy)
        return torch.cat(logprobs), torch.cat(entropy)

    @staticmethod
    def backward(context: Any, logprobs_grad: Tensor, entropy_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, tokens = context.saved_tensors
        chunks, scorer, grad_factor = context.settings
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        bias_grad = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)

        for rows, scores in _score_chunks(hidden, weight, bias, tokens, chunks, scorer):
            logits_grad = scores.minus_logprob_grad.mul_(-grad_factor * logprobs_grad[rows, None])
            if scores.minus_entropy_grad is not None:
                logits_grad = logits_grad + scores.minus_entropy_grad.mul_(-grad_factor * entropy_grad[rows, None])
            hidden_grad[rows] = linear(logits_grad, weight.T)
            if weight.dtype == torch.float32:
                weight_grad.addmm_(logits_grad.T, hidden[rows])
            else:
                weight_grad += logits_grad.T @ hidden[rows]
            if bias_grad is not None:
                bias_grad += logits_grad.sum(0)
        return hidden_grad, weight_grad, bias_grad, None, None, None, None


def _score_chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor, chunks: int, scorer: Scorer
) -> Iterator[tuple[slice, _Scores]]:
    head: Any = SimpleNamespace(weight=weight, bias=bias)
    chunk_size = math.ceil(len(hidden) / chunks)
    for start in range(0, len(hidden), chunk_size):
        rows = slice(start, start + chunk_size)
        yield rows, scorer(fp32_logits(hidden[rows].detach(), head), tokens[rows])


def _score(
    logits: Tensor,  # [chunk, vocabulary], in fp32
    tokens: Tensor,
    sampling: Sampling,
    scale: float,
    cap: float | None,
    dtype: torch.dtype,
    train_entropy: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Returns the fields of `_Scores`. With p = softmax(logits):

    -d logprob / d logits = p - onehot(token)
    -d entropy / d logits = p * (log p + entropy)
    """
    if cap:
        logits = (logits * (scale / cap)).tanh()
        scale = cap
    factor = scale / sampling.temperature
    logprobs = (logits if factor == 1 else logits * factor).log_softmax(-1)
    probabilities = logprobs.exp()

    def through_cap(grad: Tensor) -> Tensor:
        if cap:
            grad = grad * (1 - logits**2)  # the derivative of tanh
        return grad.to(dtype)

    entropy = -torch.linalg.vecdot(probabilities, logprobs)
    minus_entropy_grad = through_cap(probabilities * (logprobs + entropy[:, None])) if train_entropy else None

    if sampling.truncates:
        logprobs = truncate(logprobs, tokens, sampling)
        probabilities = logprobs.exp()
    sampled_logprobs = logprobs.gather(1, tokens[:, None])
    minus_logprob_grad = through_cap(probabilities.scatter_(1, tokens[:, None], sampled_logprobs.expm1()))
    return sampled_logprobs[:, 0], entropy, minus_logprob_grad, minus_entropy_grad


@cache
def _compiled_score() -> Any:
    return torch.compile(_score, dynamic=True)
