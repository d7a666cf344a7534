"""Tests a loss on made-up rollouts for the faults that would otherwise show only as a bad curve."""

from collections.abc import Callable
from dataclasses import fields, replace
from itertools import product
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_core.config.training import Loss
from rl_core.errors import InputError
from rl_core.plugins import PluginSource, explain
from trainer.losses import LossBatch
from trainer.losses.objective import Objective

LENGTHS = [5, 2, 7, 3, 6, 1, 4, 7]
ADVANTAGES = [1.2, -0.4, 0.0, -1.1, -0.8, 0.5, 1.0, -0.7]
STEP = 10
LONG = 50  # times the lengths, so that a sum along a row can overflow
RUNS = "it runs"  # the one rule that no experiment breaks on purpose


class Outcome(NamedTuple):
    """Holds a loss's values and gradients, each as [rollouts, tokens]. The gradients are of the real tokens' sum."""

    values: Tensor
    gradient: Tensor
    by_entropy: Tensor


def example(spread: float = 0.3, stretch: int = 1) -> LossBatch:
    """Makes two groups of four. `spread` is how far the old, the sampler's and the reference's logprobs stray."""
    generator = torch.Generator().manual_seed(0)
    positions = torch.arange(max(LENGTHS) * stretch)
    rollouts = torch.arange(len(LENGTHS))
    mask = positions < torch.tensor(LENGTHS)[:, None] * stretch

    def uniform(low: float, high: float) -> Tensor:
        return (low + (high - low) * torch.rand(mask.shape, generator=generator)) * mask

    logprobs = uniform(-3, -0.4)
    advantages = torch.tensor(ADVANTAGES)
    staleness = rollouts % 3 if spread else torch.zeros_like(rollouts)
    return LossBatch(
        logprobs=logprobs,
        old_logprobs=logprobs + uniform(-spread, spread),
        sampler_logprobs=logprobs + uniform(-spread, spread),
        ref_logprobs=logprobs + uniform(-spread, spread),
        advantages=advantages[:, None] * mask,
        mask=mask,
        token_ids=uniform(0, 100).long(),
        turn_ids=positions // (4 * stretch) * mask,
        staleness=staleness[:, None] * mask,
        entropy=uniform(0.1, 3),
        rewards=(0.5 + advantages / 2).clamp(0, 1),
        truncated=rollouts == 7,
        group_ids=rollouts // 4,
        step=STEP,
    )


def apply(objective: Objective, batch: LossBatch) -> Outcome:
    logprobs = batch.logprobs.clone().requires_grad_()
    entropy = batch.entropy.clone().requires_grad_()
    reference = batch.ref_logprobs if "ref_logprobs" in objective.needs else None
    values, _ = objective(replace(batch, logprobs=logprobs, entropy=entropy, ref_logprobs=reference))
    total = values[batch.mask].sum() + 0 * (logprobs.sum() + entropy.sum())
    return Outcome(values.detach(), *torch.autograd.grad(total, [logprobs, entropy]))


def check(function: Callable[..., Any], args: dict[str, Any], step: int = 1) -> dict[str, str]:
    """Returns what is wrong under each rule, or "" where it holds. The loss must also run at `step`."""
    objective = Objective(function, Loss(args=args), max(LENGTHS))
    try:
        apply(objective, replace(example(), step=step))
        return {RUNS: ""} | {rule: test(objective) for rule, test in RULES.items()}
    except InputError as error:
        return {RUNS: str(error)}
    except Exception as error:
        fault = f"The loss raised an error.\n{explain(error)}"
        if "NoneType" in str(error):  # ref_logprobs is the only input that can be None
            fault += '\nTo read ref_logprobs, declare @loss(needs=["ref_logprobs"]).'
        return {RUNS: fault}


def _has_a_gradient(objective: Objective) -> str:
    if any(apply(objective, batch).gradient.any() for batch in (example(spread=0), example(), example(stretch=LONG))):
        return ""
    value = apply(objective, example(spread=0)).values[0, 0]
    return (
        f"A token with advantage {ADVANTAGES[0]} has loss {value:.3g} and gradient 0, as all do at step {STEP}. "
        "Is the loss detached? It must depend on batch.logprobs, outside any .detach() or no_grad()."
    )


def _points_the_right_way(objective: Objective) -> str:
    if _has_a_gradient(objective):
        return ""
    batch = example(spread=0)
    gradient = apply(objective, batch).gradient
    rising = gradient.where(batch.advantages > 0, 0)  # of the tokens that should become likelier
    if rising.sum() >= 0:
        row, at = _largest(rising)
        cure = "The trainer minimises the loss: is a minus sign missing?" if rising.any() else "Is that meant?"
        return (
            f"At ratio 1, a token with advantage {ADVANTAGES[row]} has gradient {rising[row, at]:+.3g} by its "
            f"logprob, so a step would not make it likelier. {cure}"
        )
    neutral = apply(objective, replace(batch, advantages=0 * batch.advantages)).gradient
    falling = (gradient - neutral).where(batch.advantages < 0, 0)
    if falling.sum() < 0:
        row, at = _largest(-falling)
        return (
            f"At ratio 1, a token with advantage {ADVANTAGES[row]} has gradient {gradient[row, at]:+.3g} by its "
            f"logprob, and {neutral[row, at]:+.3g} with advantage 0. So a negative advantage makes it likelier."
        )
    return ""


def _repeats(objective: Objective) -> str:
    if text := _difference(_real_gradient(objective, example()), _real_gradient(objective, example())):
        return (
            f"On a second call, a token's gradient is {text}. The loss is random or keeps state, so it depends on how "
            "the batch is split, a replay will differ, and the next two rules cannot be tested."
        )
    return ""


def _ignores_other_rows(objective: Objective) -> str:
    if _repeats(objective):
        return ""
    for batch, row in product((example(spread=0), example()), range(len(LENGTHS))):
        alone = _real_gradient(objective, _change(batch, itemgetter(slice(row, row + 1))))
        among_others = apply(objective, batch).gradient[row, : LENGTHS[row]]
        if text := _difference(among_others, alone):
            return (
                f"The gradient depends on how the batch is split. For one token it is {text} when its rollout is alone "
                f"in a micro-batch instead of among {len(LENGTHS)}. Take no sum, mean or count across rows, such as "
                "mask.sum(): the trainer averages, and statistics of a group belong in the advantage."
            )
    return ""


def _ignores_padding(objective: Objective) -> str:
    if _repeats(objective):
        return ""
    for batch in (example(spread=0), example()):
        wider = _change(batch, lambda each: torch.nn.functional.pad(each, (0, 5)) if each.ndim == 2 else each)
        if text := _difference(_real_gradient(objective, batch), _real_gradient(objective, wider)):
            return (
                f"The gradient depends on padding. For one token it is {text} with 5 more columns of it. "
                "For a rollout's mean, write (x * batch.mask).sum(1) / batch.mask.sum(1), not x.mean(1)."
            )
    return ""


def _leaves_masked_tokens_alone(objective: Objective) -> str:
    for batch in (example(spread=0), example()):
        gradient = apply(objective, batch).gradient.where(~batch.mask, 0).nan_to_num(0)  # the trainer drops these
        if gradient.any():
            row, at = _largest(gradient.abs())
            return (
                f"Padding reaches the loss: in a rollout of {LENGTHS[row]} tokens, position {at + 1} has gradient "
                f"{gradient[row, at]:.3g}. Multiply by batch.mask before summing along a row."
            )
    return ""


def _stays_finite(objective: Objective) -> str:
    batch = example(spread=0, stretch=LONG)
    names = ("logprobs", "old_logprobs", "sampler_logprobs", "ref_logprobs")
    for levels in product((-0.5, -100.5), repeat=len(names)):
        extreme: dict[str, Any] = {name: level * batch.mask for name, level in zip(names, levels, strict=True)}
        values, gradient, _ = apply(objective, replace(batch, **extreme))
        broken = ~(values + gradient).isfinite() & batch.mask
        if broken.any():
            row, at = _largest(broken)
            inputs = ", ".join(f"{name} {level}" for name, level in zip(names, levels, strict=True))
            return (
                f"With {inputs}, advantage {ADVANTAGES[row]} and reward {batch.rewards[row]:.3g} in a rollout of "
                f"{LENGTHS[row] * LONG} tokens, the loss is {values[row, at]:.3g} and its gradient "
                f"{gradient[row, at]:.3g}. Clamp a log-ratio before exp(), as in (a - b).clamp(-20, 20).exp(), "
                "and divide by nothing that can be 0."
            )
    return ""


def _declares_the_truth(objective: Objective) -> str:
    try:
        PluginSource.find("advantage", objective.declared.advantage)
    except InputError as error:
        return str(error)
    return _is_zero_on_flat_if_declared(objective) or _uses_what_it_needs(objective)


def _is_zero_on_flat_if_declared(objective: Objective) -> str:
    if not objective.declared.zero_on_flat:
        return ""
    batch = example()
    for reward in (0, 1):
        flat = apply(objective, replace(batch, advantages=0 * batch.advantages, rewards=0 * batch.rewards + reward))
        size = torch.stack(flat).abs().sum(0).where(batch.mask, 0)
        if size.any():
            row, at = _largest(size)
            return (
                f"It declares zero_on_flat, but with advantage 0 and reward {reward} a token has loss "
                f"{flat.values[row, at]:.3g} and gradient {flat.gradient[row, at]:.3g}. Flat groups would be skipped "
                "wrongly: remove the declaration."
            )
    return ""


def _uses_what_it_needs(objective: Objective) -> str:
    batch = example()
    declared = objective.declared
    outcome = apply(objective, batch)
    slope = outcome.by_entropy.where(batch.mask, 0).abs().max()
    if slope > 0 and "entropy" not in declared.needs:
        return (
            f"Its slope by a token's entropy is {slope:.3g}, but in training entropy would have no gradient. "
            'Declare @loss(needs=["entropy"]), or write batch.entropy.detach() if that is what you mean.'
        )
    if slope == 0 and "entropy" in declared.needs:
        return 'It needs "entropy", but its slope by entropy is 0. The values come free: remove the declaration.'
    if "ref_logprobs" in declared.needs:
        moved = apply(objective, replace(batch, ref_logprobs=3 * batch.logprobs))
        if all(torch.equal(*pair) for pair in zip(outcome, moved, strict=True)):
            return (
                'It needs "ref_logprobs", but tripling them changes nothing. They cost a pass: remove the declaration.'
            )
    return ""


def _real_gradient(objective: Objective, batch: LossBatch) -> Tensor:
    """Returns the gradient by the real tokens' logprobs, end to end."""
    return apply(objective, batch).gradient[batch.mask]


def _change(batch: LossBatch, change: Callable[[Tensor], Tensor]) -> LossBatch:
    """Applies `change` to each of the batch's tensors."""
    tensors: dict[str, Any] = {each.name: getattr(batch, each.name) for each in fields(batch) if each.name != "step"}
    return LossBatch(**{name: change(tensor) for name, tensor in tensors.items()}, step=batch.step)


def _largest(values: Tensor) -> tuple[int, int]:
    """Returns the row and the column of the largest value."""
    return divmod(int(values.float().argmax()), values.shape[1])


def _difference(before: Tensor, after: Tensor) -> str:
    """Describes the largest difference, if it is more than rounding."""
    tolerance = 1e-5 * before.abs().nan_to_num(0).max().item()
    if torch.allclose(before, after, rtol=1e-4, atol=tolerance, equal_nan=True):
        return ""
    at = (before - after).abs().argmax()
    return f"{after[at]:.4g} instead of {before[at]:.4g}"


RULES = {
    "it has a gradient": _has_a_gradient,
    "a positive advantage makes a token likelier, and a negative one does not": _points_the_right_way,
    "the same batch gives the same gradient": _repeats,
    "the gradient does not depend on how the batch is split": _ignores_other_rows,
    "the gradient does not depend on padding": _ignores_padding,
    "masked tokens get no gradient": _leaves_masked_tokens_alone,
    "it stays finite at log-ratios of -100 and 100": _stays_finite,
    "what it declares is true": _declares_the_truth,
}
