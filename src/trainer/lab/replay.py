"""Applies losses to a recorded step, as its first update saw it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_core.errors import InputError
from trainer.losses.objective import Objective, needs_of
from trainer.tokens.batch import TokenBatch
from trainer.tokens.batch_loss import BatchLoss

SHOWN_TOKENS = 8
CONTEXT_TOKENS = 10  # that are shown before each


@dataclass
class Replay:
    loss: float
    metrics: dict[str, float]
    gradient: Tensor  # [sampled tokens], by the logprob of each
    warnings: list[str]


def replay(tokens: TokenBatch, objectives: Sequence[Objective]) -> Replay:
    """Computes the loss and its gradient from the recorded logprobs, in place of a model's."""
    _check_recorded(tokens, objectives)
    rollouts = tokens.computed_rollouts()
    warnings = _warn_of_skipped(tokens, objectives, rollouts)
    gradient = torch.zeros(int(tokens.lengths.sum()))
    if not rollouts:
        return Replay(0.0, {}, gradient, warnings)

    positions = tokens.positions(rollouts)
    logprobs = tokens.per_token["old_logprobs"][positions].requires_grad_()
    environment_logprobs = tokens.environment.logprobs[tokens.environment.positions(rollouts)]
    loss = BatchLoss(tokens, objectives).of(rollouts, {"logprobs": logprobs}, environment_logprobs)
    connected_loss = loss.value + 0 * logprobs.sum()  # so that a loss which ignores the logprobs has a gradient of 0
    (gradient[positions],) = torch.autograd.grad(connected_loss, logprobs)
    metrics = {name.removeprefix("loss/"): (total / count).item() for name, (total, count) in loss.metric_sums.items()}
    return Replay(loss.value.item(), metrics, gradient, warnings)


def _check_recorded(tokens: TokenBatch, objectives: Sequence[Objective]) -> None:
    if "ref_logprobs" in needs_of(objectives) and "ref_logprobs" not in tokens.per_token:
        raise InputError(f"ref_logprobs were not recorded in step {tokens.step}, since its loss did not need them.")


def _warn_of_skipped(tokens: TokenBatch, objectives: Sequence[Objective], computed: list[int]) -> list[str]:
    warnings = []
    skipped = sorted(set(range(len(tokens.lengths))) - set(computed))
    unrecorded = f"logprobs and entropy were not recorded for {len(skipped)} rollouts of flat groups, which training"
    if any(not objectives[number].zero_on_flat for number in tokens.algorithms[skipped].tolist()):
        warnings.append(f"{unrecorded} skipped. They count as 0 here, but this loss does not declare zero_on_flat.")
    elif skipped and tokens.per_token["advantages"][tokens.positions(skipped)].any():
        warnings.append(f"{unrecorded} skipped. They count as 0 here, but this advantage is not 0 in them.")
    if any(objective.declared.on_environment for objective in objectives) and not tokens.environment.lengths.any():
        warnings.append("no tokens of the environment were recorded, so on_environment adds nothing here.")
    return warnings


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
