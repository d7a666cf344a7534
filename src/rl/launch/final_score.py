"""Words the score that a run ends with: each eval before and after training, and their paired difference."""

from collections import defaultdict
from statistics import fmean

from rl.statistics import paired_interval
from rl_core.run import history
from rl_core.run.folder import RunFolder
from rl_core.run.history import EvalRecord

Rewards = dict[tuple[int, int], list[float]]  # by the group's number and its example's id


def final_scores(folder: RunFolder) -> list[str]:
    """Returns one clause for each environment that was evaluated at the run's last step."""
    last_step = history.last_step(folder)
    if not last_step:
        return []
    records = history.evals(folder)
    before = {record.env: record for record in records if record.step == 0}
    after = [record for record in records if record.step == last_step and record.held_out is not None]
    return [_describe(folder, before.get(record.env), record) for record in after]


def _describe(folder: RunFolder, before: EvalRecord | None, after: EvalRecord) -> str:
    kind = "held-out" if after.held_out else "training"
    examples = f'{after.examples:,} {kind} examples of "{after.env}"'
    if after.score is None:
        return f"no score on {examples}, since in the last eval {after.flaw}"

    obstacle = _why_incomparable(before, after) if before else ""
    rewards_before = _read_rewards(folder, before) if before and not obstacle else {}
    rewards_after = _read_rewards(folder, after)
    every_reward = {reward for group in [*rewards_before.values(), *rewards_after.values()] for reward in group}
    is_accuracy = every_reward <= {0, 1} and after.reward_range == (0, 1)
    title = f"{'accuracy' if is_accuracy else 'reward'} on {examples}"
    style = ".1%" if is_accuracy else ".3f"

    if not before:
        return f"{title}: {after.score:{style}} after training"
    if not obstacle and rewards_before.keys() != rewards_after.keys():
        obstacle = "the eval before it had other examples"
    if obstacle:
        return f"{title}: {after.score:{style}} after training; {obstacle}"

    gains = [fmean(rewards_after[example]) - fmean(rewards_before[example]) for example in rewards_before]
    lowest, highest = after.reward_range
    least, most = paired_interval(gains, max(highest - lowest, *map(abs, gains)))
    return (
        f"{title}: {before.score:{style}} before, {after.score:{style}} after, "
        f"difference {fmean(gains):+{style}} (95%: {least:+{style}} to {most:+{style}})"
    )


def _why_incomparable(before: EvalRecord, after: EvalRecord) -> str:
    """Says why the two evals cannot be compared. It is empty if they can."""
    if before.flaw:
        return f"in the eval before training, {before.flaw}"
    if not before.is_same_test(after):
        return "the eval before it had other examples or settings, or another version of the environment"
    return ""


def _read_rewards(folder: RunFolder, record: EvalRecord) -> Rewards:
    rewards = defaultdict(list)
    for rollout in history.eval_rollouts(folder, record):
        rewards[rollout["group"], rollout["example_id"]].append(rollout["reward"])
    return rewards
