"""Tests an algorithm on made-up rollouts for the faults that would otherwise show only as a bad curve."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from rl_core.config.training import Loss
from rl_core.errors import ExplainedError, InputError
from rl_core.plugins import PluginSource, explain
from trainer.losses import LossBatch
from trainer.losses.api import NamedValues
from trainer.losses.made_up import ADVANTAGES, LENGTHS, STEP, environment_example
from trainer.losses.objective import Objective
from trainer.losses.trial import Trial, changed

LONG = 50  # times the lengths, so that a sum along a row can overflow
RUNS = "it runs"  # the one rule that no experiment breaks on purpose


def check(function: Callable[..., Any], args: dict[str, Any], step: int = 1) -> dict[str, str]:
    """Returns what is wrong under each rule, or "" where it holds. The loss must also run at `step`."""
    objective = Objective(function, Loss(args=args), max(LENGTHS))
    rules = dict(RULES)
    if objective.declared.annotate:
        rules["it moves toward any teacher_logprobs"] = _follows_the_teacher
    if objective.declared.on_environment:
        rules["on_environment does not depend on how the batch is split"] = _keeps_environment_rows_apart
    try:
        trial = Trial(objective)
        trial.apply(replace(trial.example(), step=step))
        faults = {rule: test(trial) for rule, test in rules.items()}
        if objective.declared.after_step:
            objective.run_hook("after_step", trial.as_trainer_gives(trial.example()))
            trial.apply(trial.example())
        return {RUNS: ""} | faults
    except ExplainedError as error:
        return {RUNS: str(error)}
    except Exception as error:
        return {RUNS: f"It raised an error.\n{explain(error)}{_likely_cure(error)}"}


def _likely_cure(error: Exception) -> str:
    """Reads the error's text, since Python raises the same types for many faults."""
    if "mappingproxy" in str(error):
        return "\nThe loss may only read the state. Change it in before_step or after_step."
    if "NoneType" in str(error):  # ref_logprobs is the only tensor that can be None
        return '\nIf it reads ref_logprobs, declare @loss(needs=["ref_logprobs"]).'
    return ""


def _has_a_gradient(trial: Trial) -> str:
    if any(
        trial.apply(batch).gradient.any()
        for batch in (trial.example(spread=0), trial.example(), trial.example(stretch=LONG))
    ):
        return ""
    value = trial.apply(trial.example(spread=0)).values[0, 0]
    return (
        f"A token with advantage {ADVANTAGES[0]} has loss {value:.3g} and gradient 0, as all do at step {STEP}. "
        "Is the loss detached? It must depend on batch.logprobs, outside any .detach() or no_grad()."
    )


def _points_the_right_way(trial: Trial) -> str:
    if _has_a_gradient(trial):
        return ""
    batch = trial.example(spread=0)
    gradient = trial.apply(batch).gradient
    neutral = trial.apply(replace(batch, advantages=0 * batch.advantages)).gradient
    rising = gradient.where(batch.advantages > 0, 0)  # of the tokens that should become likelier
    is_wrong = rising.sum() >= 0
    if trial.declared.annotate or not trial.declared.needs_reward:  # made-up values may outweigh the advantage
        rising = (gradient - neutral).where(batch.advantages > 0, 0)
        is_wrong = rising.sum() > 0
    if is_wrong:
        row, at = _largest(rising)
        cure = "The trainer minimises the loss: is a minus sign missing?" if rising.any() else "Is that meant?"
        return (
            f"At ratio 1, a token with advantage {ADVANTAGES[row]} has gradient {rising[row, at]:+.3g} by its "
            f"logprob, so a step would not make it likelier. {cure}"
        )
    falling = (gradient - neutral).where(batch.advantages < 0, 0)
    if falling.sum() < 0:
        row, at = _largest(-falling)
        return (
            f"At ratio 1, a token with advantage {ADVANTAGES[row]} has gradient {gradient[row, at]:+.3g} by its "
            f"logprob, and {neutral[row, at]:+.3g} with advantage 0. So a negative advantage makes it likelier."
        )
    return ""


def _follows_the_teacher(trial: Trial) -> str:
    batch = trial.example(spread=0)
    if "teacher_logprobs" not in batch.values:
        return ""
    gradients = []
    for factor in (1.1, 0.9):  # the teacher finds each token a little less likely, and then a little likelier
        values = NamedValues({**batch.values, "teacher_logprobs": factor * batch.logprobs})
        gradients.append(_real_gradient(trial, replace(batch, values=values)).sum())
    if gradients[1] > gradients[0]:
        return "The likelier the teacher finds a token, the less a step would favour it. Is a minus sign missing?"
    return ""


def _repeats(trial: Trial) -> str:
    if text := _difference(_real_gradient(trial, trial.example()), _real_gradient(trial, trial.example())):
        return (
            f"On a second call, a token's gradient is {text}. The loss is random or keeps state, so it depends on how "
            "the batch is split, a replay will differ, and the next two rules cannot be tested."
        )
    return ""


def _ignores_other_rows(trial: Trial) -> str:
    if _repeats(trial):
        return ""
    for batch, row in product((trial.example(spread=0), trial.example()), range(len(LENGTHS))):
        alone = _real_gradient(trial, changed(batch, itemgetter(slice(row, row + 1))))
        among_others = trial.apply(batch).gradient[row, : LENGTHS[row]]
        if text := _difference(among_others, alone):
            return (
                f"The gradient depends on how the batch is split. For one token it is {text} when its rollout is alone "
                f"in a micro-batch instead of among {len(LENGTHS)}. Take no sum, mean or count across rows, such as "
                "mask.sum(): the trainer averages, and statistics of the batch belong in before_step."
            )
    return ""


def _ignores_padding(trial: Trial) -> str:
    if _repeats(trial):
        return ""
    for batch in (trial.example(spread=0), trial.example()):
        wider = changed(batch, _with_more_padding)
        if text := _difference(_real_gradient(trial, batch), _real_gradient(trial, wider)):
            return (
                f"The gradient depends on padding. For one token it is {text} with 5 more columns of it. "
                "For a rollout's mean, write (x * batch.mask).sum(1) / batch.mask.sum(1), not x.mean(1)."
            )
    return ""


def _leaves_masked_tokens_alone(trial: Trial) -> str:
    for batch in (trial.example(spread=0), trial.example()):
        gradient = trial.apply(batch).gradient.where(~batch.mask, 0).nan_to_num(0)  # the trainer drops these
        if gradient.any():
            row, at = _largest(gradient.abs())
            return (
                f"Padding reaches the loss: in a rollout of {LENGTHS[row]} tokens, position {at + 1} has gradient "
                f"{gradient[row, at]:.3g}. Multiply by batch.mask before summing along a row."
            )
    return ""


def _stays_finite(trial: Trial) -> str:
    batch = trial.example(spread=0, stretch=LONG)
    names = ("logprobs", "old_logprobs", "sampler_logprobs", "ref_logprobs")
    for levels in product((-0.5, -100.5), repeat=len(names)):
        extreme: dict[str, Any] = {name: level * batch.mask for name, level in zip(names, levels, strict=True)}
        values, gradient, _ = trial.apply(replace(batch, **extreme))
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


def _declares_the_truth(trial: Trial) -> str:
    if isinstance(trial.declared.advantage, str):
        try:
            PluginSource.find("advantage", trial.declared.advantage)
        except InputError as error:
            return str(error)
    declared_needs = trial.declared.needs | ({"teacher"} if trial.declared.needs_teacher else set())
    if undeclared := trial.models.used - declared_needs:
        return f'Its annotate asks a model. Declare needs="{max(undeclared)}".'
    return _is_zero_on_flat_if_declared(trial) or _uses_what_it_needs(trial)


def _is_zero_on_flat_if_declared(trial: Trial) -> str:
    if not trial.declared.zero_on_flat:
        return ""
    batch = trial.example()
    for reward in (0, 1):
        flat = trial.apply(replace(batch, advantages=0 * batch.advantages, rewards=0 * batch.rewards + reward))
        size = torch.stack(flat).abs().sum(0).where(batch.mask, 0)
        if size.any():
            row, at = _largest(size)
            return (
                f"It declares zero_on_flat, but with advantage 0 and reward {reward} a token has loss "
                f"{flat.values[row, at]:.3g} and gradient {flat.gradient[row, at]:.3g}. Flat groups would be skipped "
                "wrongly: remove the declaration."
            )
    return ""


def _uses_what_it_needs(trial: Trial) -> str:
    batch = trial.example()
    declared = trial.declared
    outcome = trial.apply(batch)
    slope = outcome.by_entropy.where(batch.mask, 0).abs().max()
    if slope > 0 and "entropy" not in declared.needs:
        return (
            f"Its slope by a token's entropy is {slope:.3g}, but in training entropy would have no gradient. "
            'Declare @loss(needs=["entropy"]), or write batch.entropy.detach() if that is what you mean.'
        )
    if slope == 0 and "entropy" in declared.needs:
        return 'It needs "entropy", but its slope by entropy is 0. The values come free: remove the declaration.'
    if "ref_logprobs" in declared.needs and not (declared.before_step or declared.after_step):
        moved = trial.apply(replace(batch, ref_logprobs=3 * batch.logprobs))
        if all(torch.equal(*pair) for pair in zip(outcome, moved, strict=True)):
            return (
                'It needs "ref_logprobs", but tripling them changes nothing. They cost a pass: remove the declaration.'
            )
    return ""


def _keeps_environment_rows_apart(trial: Trial) -> str:
    batch = environment_example()
    gradient = trial.environment_gradient(batch)
    if not gradient.isfinite().all():
        return "The gradient of on_environment is not finite. A row may have no token, so divide by no row's count."
    rows = [changed(batch, itemgetter(slice(row, row + 1))) for row in range(len(LENGTHS))]
    alone = [trial.environment_gradient(changed(row, _with_more_padding)) for row in rows if row.mask.any()]
    if text := _difference(gradient, torch.cat(alone)):
        return (
            f"For one token, the gradient of on_environment is {text} when its rollout is alone and has more padding. "
            "Take no sum, mean or count across rows: the trainer averages."
        )
    return ""


def _real_gradient(trial: Trial, batch: LossBatch) -> Tensor:
    """Returns the gradient by the real tokens' logprobs, end to end."""
    return trial.apply(batch).gradient[batch.mask]


def _with_more_padding(tensor: Tensor) -> Tensor:
    return torch.nn.functional.pad(tensor, (0, 5)) if tensor.ndim == 2 else tensor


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
