"""Computes logprobs and gradients the plain way, in transformers and PEFT alone. None of Tercet's code runs here."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper


def load(
    model_dir: Path,
    adapter: Path | None = None,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
    attention: str = "eager",
) -> Any:
    model = AutoModelForCausalLM.from_pretrained(model_dir, dtype=dtype, attn_implementation=attention)
    if adapter:
        model = PeftModel.from_pretrained(model, adapter, is_trainable=True)
    return model.to(device).eval()


def distribution(logits: Tensor, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    """Returns the logprobs of the distribution that these settings sample from."""
    logits = logits.float() / temperature
    if top_k:
        logits = TopKLogitsWarper(top_k)(None, logits)
    if top_p < 1:
        logits = TopPLogitsWarper(top_p)(None, logits)
    return logits.log_softmax(-1)


def logprobs(model: Any, turns: Sequence[Any], **sampling: Any) -> list[Tensor]:
    """Returns the logprobs of each turn's sampled ids. Every turn is a separate, padded row."""
    rows = [torch.tensor(turn.prompt_ids + turn.sampled_ids, device=model.device) for turn in turns]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    all_logits = model(input_ids=ids, attention_mask=mask).logits  # [turns, positions, vocabulary]

    by_turn = []
    for turn, row, logits in zip(turns, rows, all_logits, strict=True):
        start = len(turn.prompt_ids)
        predicting = logits[start - 1 : len(row) - 1]  # each position predicts the token after it
        sampled_ids = row[start:, None]
        by_turn.append(distribution(predicting, **sampling).gather(1, sampled_ids)[:, 0])
    return by_turn


def grpo_gradient(
    model: Any, batch: Any, score: Callable[..., list[Tensor]] = logprobs, **sampling: Any
) -> dict[str, Tensor]:
    """Returns GRPO's gradient at a ratio of 1, by the parameter's name.

    That is the gradient of -weight * advantage * log p, averaged over the batch's tokens,
    where the weight is the constant min(p / the sampler's p, 2).
    """
    turns = []
    advantages = []
    for group in batch.groups:
        for rollout in group.rollouts:
            turns += rollout.turns
            advantages += [rollout.advantage] * len(rollout.turns)

    losses = []
    for turn, advantage, model_logprobs in zip(turns, advantages, score(model, turns, **sampling), strict=True):
        sampler_logprobs = torch.tensor(turn.logprobs, device=model.device)
        weight = (model_logprobs.detach() - sampler_logprobs).exp().clamp(max=2)
        losses.append(-weight * advantage * model_logprobs)
    model.zero_grad()
    torch.cat(losses).mean().backward()

    gradient = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            gradient[name.replace(".default", "")] = parameter.grad.cpu()
    return gradient


def relative_error(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    """Returns the largest relative error of any tensor of a gradient."""
    assert actual.keys() == expected.keys()
    errors = []
    for name, tensor in expected.items():
        error = (actual[name] - tensor).norm() / tensor.norm().clamp(min=1e-12)
        errors.append(error.item())
    return max(errors)


@torch.no_grad()
def mismatch(model: Any, turns: Sequence[Any], **sampling: Any) -> tuple[Tensor, Tensor]:
    """Returns the KL estimate and the median |log ratio| between a model and the logprobs that the turns hold."""
    sampler_logprobs = torch.cat([torch.tensor(turn.logprobs) for turn in turns])
    log_ratio = torch.cat(logprobs(model, turns, **sampling)) - sampler_logprobs
    kl = (log_ratio.exp() - log_ratio - 1).mean()
    return kl, log_ratio.abs().median()
