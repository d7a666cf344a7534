"""This module says why an environment's groups have stopped varying, and whether the task or the training did it."""

from statistics import fmean

from orchestrator.metrics.estimators import wilson_interval
from orchestrator.metrics.health.collapse import Collapse, describe_commonest
from orchestrator.metrics.health.env_history import RECENT_GROUPS, EnvHistory, GroupAnswers
from orchestrator.metrics.health.series import standard_error
from orchestrator.metrics.health.symptoms import suggest_learning_rate
from orchestrator.metrics.verdict import TOO_EASY_ABOVE, assess, normalised_reward
from orchestrator.worker.protocol import Failure
from rl_core.messages import Group

BY_CHANCE = 0.01  # flat groups that are at least this likely, with the signal of the start, are blamed on nothing
GAIN_STANDARD_ERRORS = 2
FAILURE_CAUSES = ("outage", "reward_failing", "rollouts_failing")


def explain_no_signal(
    history: EnvHistory, flat: list[Group], failures: list[Failure], collapse: Collapse | None, learning_rate: float
) -> str:
    """Returns the figures of an environment's flat groups, and their cause in indented lines."""
    report = assess(history.label, flat, failures, history.facts)
    report.pass_at = {}  # these groups are no fair sample
    cause = ""
    if report.cause not in FAILURE_CAUSES and normalised_reward(flat) <= TOO_EASY_ABOVE:
        cause = _cause_in_training(history, flat, collapse, learning_rate)
    diagnosis = f"  {cause}" if cause else report.diagnosis()
    return f'env "{history.label}": {report.figures()}\n{diagnosis}'


def _cause_in_training(history: EnvHistory, flat: list[Group], collapse: Collapse | None, learning_rate: float) -> str:
    """Returns what training has done to the signal. It is empty if the task had none to begin with."""
    remedy = f"Train again with {suggest_learning_rate(learning_rate)}."
    if collapse:
        return f"The training is to blame, not the task: the model has collapsed. {collapse.description} {remedy}"
    if not history.start or assess(history.label, history.start, [], history.facts).verdict != "learnable":
        return ""

    varied = [float(not group.flat) for group in history.start]
    at_start = f"At the start, {fmean(varied):.0%} of the groups varied."
    least_signal, _ = wilson_interval(varied)
    if (1 - least_signal) ** len(flat) >= BY_CHANCE:
        return f"{at_start} So few flat groups may be chance. Raise max_flat_steps."

    start = history.rewards.first(len(history.start))
    now = history.rewards.latest(len(flat))
    commonest = describe_commonest([GroupAnswers.of(group) for group in flat[-RECENT_GROUPS:]])
    if now.mean - start.mean > GAIN_STANDARD_ERRORS * standard_error(start, now):
        return (
            f"Training has raised the reward from {start.mean:.2f} to {now.mean:.2f}, and the model now scores the "
            f"same on every try of an example. {commonest} "
            "To go further, raise sampling.temperature or extra_rollouts."
        )
    return (
        f"The training is to blame, not the task. {at_start} Now none does, and the reward has gone from "
        f"{start.mean:.2f} to {now.mean:.2f}. {commonest} {remedy}"
    )
