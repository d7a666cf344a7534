"""The plain way, in transformers and PEFT alone. No code of the product runs here."""

from collections.abc import Sequence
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
    return (PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model).to(device).eval()


def distribution(logits: Tensor, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    logits = logits.float() / temperature
    if top_k:
        logits = TopKLogitsWarper(top_k)(None, logits)
    if top_p < 1:
        logits = TopPLogitsWarper(top_p)(None, logits)
    return logits.log_softmax(-1)


def logprobs(model: Any, turns: Sequence[Any], **sampling: Any) -> list[Tensor]:
    """For each turn, the logprobs of its sampled ids. Every turn is a padded row of its own."""
    rows = [torch.tensor(turn.prompt_ids + turn.sampled_ids, device=model.device) for turn in turns]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    found = []
    for turn, row, logits in zip(turns, rows, model(input_ids=ids, attention_mask=mask).logits, strict=True):
        start = len(turn.prompt_ids)
        found.append(distribution(logits[start - 1 : len(row) - 1], **sampling).gather(1, row[start:, None])[:, 0])
    return found


def grpo_gradient(model: Any, batch: Any, **sampling: Any) -> dict[str, Tensor]:
    """At ratio 1, GRPO's gradient is that of -min(p / sampler's p, 2) A log p, averaged over the batch's tokens."""
    turns = [(turn, rollout) for group in batch.groups for rollout in group.rollouts for turn in rollout.turns]
    terms = []
    for (turn, rollout), mine in zip(turns, logprobs(model, [turn for turn, _ in turns], **sampling), strict=True):
        weight = (mine.detach() - torch.tensor(turn.logprobs, device=model.device)).exp().clamp(max=2)
        terms.append(-weight * rollout.advantage * mine)
    model.zero_grad()
    torch.cat(terms).mean().backward()
    return {
        name.replace(".default", ""): each.grad.cpu() for name, each in model.named_parameters() if each.requires_grad
    }


def relative_error(found: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    """The worst over the tensors of two gradients."""
    assert found.keys() == expected.keys()
    return max(((found[name] - each).norm() / each.norm().clamp(min=1e-12)).item() for name, each in expected.items())


@torch.no_grad()
def mismatch(model: Any, turns: Sequence[Any], **sampling: Any) -> tuple[Tensor, Tensor]:
    """The KL estimate and the median |log ratio| between a model and the logprobs that the turns hold."""
    served = torch.tensor([logprob for turn in turns for logprob in turn.logprobs])
    log_ratio = torch.cat(logprobs(model, turns, **sampling)) - served
    return (log_ratio.exp() - log_ratio - 1).mean(), log_ratio.abs().median()
