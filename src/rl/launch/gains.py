"""Measures by how much one step of a run beats another, paired on the examples that both were scored on."""

from statistics import fmean
from typing import NamedTuple

from rl.statistics import paired_interval
from rl_core.run import fingerprints, history
from rl_core.run.folder import RunFolder
from rl_core.run.history import EvalRecord

Rewards = dict[tuple[int, int], list[float]]  # by the group's number and its example's id


class PairedGain(NamedTuple):
    """A gain is positive if the second model is the better one, whether it is in reward or in loss."""

    mean: float
    least: float  # this and `most` are the ends of the 95% interval
    most: float


def eval_gain(folder: RunFolder, first: EvalRecord, second: EvalRecord) -> PairedGain | None:
    """Returns by how much the second eval beats the first, or None if the two cannot be compared."""
    if first.flaw or second.flaw or not first.is_same_test(second):
        return None
    return paired_gain(folder, first, second)


def paired_gain(folder: RunFolder, first: EvalRecord, second: EvalRecord) -> PairedGain | None:
    """Returns None unless the two evals have the same examples."""
    first_rewards = _read_rewards(folder, first)
    second_rewards = _read_rewards(folder, second)
    if not first_rewards or first_rewards.keys() != second_rewards.keys():
        return None
    gains = [fmean(second_rewards[example]) - fmean(first_rewards[example]) for example in first_rewards]
    lowest, highest = second.reward_range
    return PairedGain(fmean(gains), *paired_interval(gains, max(highest - lowest, *map(abs, gains))))


def validation_gain(folder: RunFolder, first_step: int, second_step: int) -> PairedGain | None:
    """Returns by how much the second step's validation loss is lower, or None if the two cannot be compared."""
    changed_after = fingerprints.last_change(folder, "sft", "eval")
    if changed_after and min(first_step, second_step) <= changed_after:
        return None
    first = history.validation_losses(folder, first_step)
    second = history.validation_losses(folder, second_step)
    tokens = [example.tokens for example in first]
    if not first or tokens != [example.tokens for example in second]:
        return None
    # The validation loss is a mean over tokens, so a long example weighs more. These gains average to its difference.
    mean_tokens = fmean(tokens)
    gains = [(one.total - other.total) / mean_tokens for one, other in zip(first, second, strict=True)]
    return PairedGain(fmean(gains), *paired_interval(gains, max(map(abs, gains))))


def _read_rewards(folder: RunFolder, record: EvalRecord) -> Rewards:
    by_example = history.eval_rollouts_by_example(folder, record)
    return {example: [rollout["reward"] for rollout in rollouts] for example, rollouts in by_example.items()}
