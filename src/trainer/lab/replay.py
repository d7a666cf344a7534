"""Applies losses to a recorded step, as its first update saw it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_core.errors import InputError
from trainer.losses.objective import Objective
from trainer.token_batch import TokenBatch

SHOWN, CONTEXT = 8, 10  # tokens, and how many before each


@dataclass
class Replay:
    loss: float
    metrics: dict[str, float]
    gradient: Tensor  # by the logprob of each sampled token
    warnings: list[str]


def replay(tokens: TokenBatch, objective: Objective) -> Replay:
    if "ref_logprobs" in objective.needs and "ref_logprobs" not in tokens.per_token:
        raise InputError(f"ref_logprobs were not recorded in step {tokens.step}, since its loss did not need them.")
    starts = tokens.lengths.cumsum(0) - tokens.lengths
    recorded = ~tokens.per_token["old_logprobs"][starts].isnan()
    rollouts, gradient = recorded.nonzero()[:, 0].tolist(), torch.zeros(int(tokens.lengths.sum()))
    warnings = []
    if not (recorded.all() or objective.zero_on_flat):
        warnings.append(
            f"logprobs and entropy were not recorded for {int((~recorded).sum())} rollouts of flat groups, which "
            "training skipped. They count as 0 here, but this loss does not declare zero_on_flat."
        )
    if not rollouts:
        return Replay(0.0, {}, gradient, warnings)
    positions = tokens.positions(rollouts)
    logprobs = tokens.per_token["old_logprobs"][positions].requires_grad_()
    batch, real = tokens.loss_batch(rollouts, logprobs, tokens.per_token["entropy"][positions])
    values, tallies = objective(batch)
    loss = (values.flatten()[real] * tokens.weights(objective)[positions]).sum()
    gradient[positions] = torch.autograd.grad(loss + 0 * logprobs.sum(), logprobs)[0]
    metrics = {name: (total / count).item() for name, (total, count) in tallies.items()}
    return Replay(loss.item(), metrics, gradient, warnings)


def cosine(one: Replay, other: Replay) -> float | None:
    first, second = one.gradient.double(), other.gradient.double()
    return (first @ second / size).item() if (size := first.norm() * second.norm()) else None


def most_different(tokens: TokenBatch, one: Replay, other: Replay) -> list[dict[str, Any]]:
    """Each gradient is scaled to length 1 first, since Adam ignores the scale."""
    first, second = (torch.nn.functional.normalize(each.gradient, dim=0, eps=1e-30) for each in (one, other))
    gaps, ends, columns = (first - second).abs(), tokens.lengths.cumsum(0), tokens.per_token
    found = []
    for at in gaps.argsort(descending=True, stable=True)[: min(SHOWN, int((gaps > 1e-6).sum()))].tolist():
        rollout = int(torch.searchsorted(ends, at, right=True))
        start = int(ends[rollout] - tokens.lengths[rollout])
        found.append(
            {
                "rollout": rollout,
                "position": at - start,
                "ids": columns["token_ids"][max(start, at - CONTEXT) : at + 1].tolist(),
                "advantage": columns["advantages"][at].item(),
                "ratio": (columns["old_logprobs"][at] - columns["sampler_logprobs"][at]).exp().item(),
                "gradients": [one.gradient[at].item(), other.gradient[at].item()],
            }
        )
    return found
