"""The score that a run ends with: each eval before and after training, and their paired difference."""

from collections import defaultdict
from statistics import fmean

from rl.compare.statistics import paired_interval
from rl_core import eval_rows, files
from rl_core.eval_rows import Row
from rl_core.run_folder import RunFolder


def final_scores(folder: RunFolder) -> list[str]:
    """One clause for each environment that was evaluated at the run's last step."""
    last_step = max((row["step"] for row in files.read_rows(folder.metrics)), default=None)
    evals = eval_rows.read_evals(folder)
    first = {row["env"]: row for row in evals if row["step"] == 0}
    last = [row for row in evals if row["step"] == last_step and "held_out" in row]
    return [_describe(folder, first.get(row["env"]), row) for row in last]


def _describe(folder: RunFolder, before: Row | None, after: Row) -> str:
    examples = f'{after["examples"]:,} {_kind(after)} examples of "{after["env"]}"'
    if flaw := eval_rows.flaw(after):
        return f"no score on {examples}, since in the last eval {flaw}"
    obstacle = _obstacle(before, after) if before else ""
    rows = [before, after] if before and not obstacle else [after]

    rewards = [_rewards_by_example(folder, row) for row in rows]
    right_or_wrong = all(reward in (0, 1) for each in rewards for group in each.values() for reward in group)
    name, style = ("accuracy", ".1%") if right_or_wrong and _range(after) == (0, 1) else ("reward", ".3f")
    if obstacle or not before:
        return f"{name} on {examples}: {after['reward']:{style}} after training" + (obstacle and f"; {obstacle}")
    if rewards[0].keys() != rewards[1].keys():
        return f"{name} on {examples}: {after['reward']:{style}} after training; the eval before it had other examples"

    gaps = [fmean(rewards[1][example]) - fmean(rewards[0][example]) for example in rewards[0]]
    low, high = _range(after)
    least, most = paired_interval(gaps, max(high - low, *map(abs, gaps)))
    return (
        f"{name} on {examples}: {before['reward']:{style}} before, {after['reward']:{style}} after, "
        f"difference {fmean(gaps):+{style}} (95%: {least:+{style}} to {most:+{style}})"
    )


def _obstacle(before: Row, after: Row) -> str:
    """Says why the two evals cannot be compared. It is empty if they can."""
    if flaw := eval_rows.flaw(before):
        return f"in the eval before training, {flaw}"
    if not eval_rows.same_test(before, after):
        return "the eval before it had other examples or settings, or another version of the environment"
    return ""


def _kind(row: Row) -> str:
    return "held-out" if row["held_out"] else "training"


def _range(row: Row) -> tuple[float, float]:
    low, high = row["reward_range"]
    return low, high


def _rewards_by_example(folder: RunFolder, row: Row) -> dict[tuple[int, int], list[float]]:
    rewards = defaultdict(list)
    for rollout in files.read_rows(folder.path / row["file"]):
        rewards[rollout["group"], rollout["example_id"]].append(rollout["reward"])
    return rewards
