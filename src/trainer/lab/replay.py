"""Applies losses to a recorded step, as its first update saw it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_core.errors import InputError
from trainer.losses.objective import Objective
from trainer.token_batch import TokenBatch

SHOWN_TOKENS = 8
CONTEXT_TOKENS = 10  # that are shown before each


@dataclass
class Replay:
    loss: float
    metrics: dict[str, float]
    gradient: Tensor  # [sampled tokens], by the logprob of each
    warnings: list[str]


def replay(tokens: TokenBatch, objective: Objective) -> Replay:
    """Computes the loss and its gradient from the recorded logprobs, in place of a model's."""
    if "ref_logprobs" in objective.needs and "ref_logprobs" not in tokens.per_token:
        raise InputError(f"ref_logprobs were not recorded in step {tokens.step}, since its loss did not need them.")
    first_positions = tokens.lengths.cumsum(0) - tokens.lengths
    was_skipped = tokens.per_token["old_logprobs"][first_positions].isnan()  # [rollouts]
    warnings = []
    if was_skipped.any() and not objective.zero_on_flat:
        warnings.append(
            f"logprobs and entropy were not recorded for {int(was_skipped.sum())} rollouts of flat groups, which "
            "training skipped. They count as 0 here, but this loss does not declare zero_on_flat."
        )
    gradient = torch.zeros(int(tokens.lengths.sum()))
    rollouts = [index for index, skipped in enumerate(was_skipped.tolist()) if not skipped]
    if not rollouts:
        return Replay(0.0, {}, gradient, warnings)

    positions = tokens.positions(rollouts)
    logprobs = tokens.per_token["old_logprobs"][positions].requires_grad_()
    batch, real_tokens = tokens.loss_batch(rollouts, logprobs, tokens.per_token["entropy"][positions])
    token_losses, metric_sums = objective(batch)
    loss = (token_losses.flatten()[real_tokens] * tokens.weights(objective)[positions]).sum()
    connected_loss = loss + 0 * logprobs.sum()  # so that a loss which ignores the logprobs has a gradient of 0
    (gradient[positions],) = torch.autograd.grad(connected_loss, logprobs)
    metrics = {name: (total / count).item() for name, (total, count) in metric_sums.items()}
    return Replay(loss.item(), metrics, gradient, warnings)


def cosine(one: Replay, other: Replay) -> float | None:
    """Returns the cosine between the two gradients, or None if either is zero."""
    first = one.gradient.double()
    second = other.gradient.double()
    norms = first.norm() * second.norm()
    if not norms:
        return None
    return (first @ second / norms).item()


def most_different(tokens: TokenBatch, one: Replay, other: Replay) -> list[dict[str, Any]]:
    """Describes the tokens on which the two gradients differ most."""
    gaps = (_unit_length(one.gradient) - _unit_length(other.gradient)).abs()  # Adam ignores a gradient's scale
    count = min(SHOWN_TOKENS, int((gaps > 1e-6).sum()))
    ends = tokens.lengths.cumsum(0)
    per_token = tokens.per_token
    described = []
    for index in gaps.argsort(descending=True, stable=True)[:count].tolist():
        rollout = int(torch.searchsorted(ends, index, right=True))
        rollout_start = int(ends[rollout] - tokens.lengths[rollout])
        context_start = max(rollout_start, index - CONTEXT_TOKENS)
        log_ratio = per_token["old_logprobs"][index] - per_token["sampler_logprobs"][index]
        described.append(
            {
                "rollout": rollout,
                "position": index - rollout_start,
                "ids": per_token["token_ids"][context_start : index + 1].tolist(),
                "advantage": per_token["advantages"][index].item(),
                "ratio": log_ratio.exp().item(),
                "gradients": [one.gradient[index].item(), other.gradient[index].item()],
            }
        )
    return described


def _unit_length(gradient: Tensor) -> Tensor:
    return torch.nn.functional.normalize(gradient, dim=0, eps=1e-30)
