"""These functions compute the metrics that follow from a batch's rollouts: rewards, lengths and staleness.

Groups that dynamic sampling has replaced count in every figure but staleness and the environments' shares, since
they were sampled but not trained on. Extra rollouts count in the totals, but not in the mean rewards and lengths.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from rl_core.messages import Batch, Group, Metrics, Rollout


def batch_metrics(batch: Batch, replaced: list[Group], filters_examples: bool) -> Metrics:
    groups = batch.groups + replaced
    rollouts = rollouts_of(groups)
    first_rounds = rollouts_of(group.first_round for group in groups)
    lengths = [rollout.sampled_tokens for rollout in rollouts]
    staleness = [_staleness(rollout, batch.step) for rollout in rollouts_of(batch.groups)]
    metrics: Metrics = {
        "reward/mean": fmean(rollout.reward for rollout in first_rounds),
        "groups/flat": fmean(map(_is_flat, groups)),
        "rollouts/scored": len(rollouts),
        "rollouts/extra": len(rollouts) - len(first_rounds),
        "rollouts/truncated": fmean(rollout.truncated for rollout in first_rounds),
        "rollouts/rewritten": sum(rollout.rewritten for rollout in rollouts),
        "length/prompt": fmean(len(rollout.turns[0].prompt_ids) for rollout in first_rounds),
        "length/mean": fmean(rollout.sampled_tokens for rollout in first_rounds),
        "length/max": max(lengths),
        "staleness/mean": fmean(staleness),
        "staleness/max": max(staleness),
        "tokens/sampled": sum(lengths),
    }

    by_env = groups_by_env(groups)
    for env, env_groups in by_env.items():
        for name, value in _env_metrics(env_groups).items():
            metrics[f"env/{env}/{name}"] = value
        if filters_examples:
            metrics[f"env/{env}/reward_unfiltered"] = _unfiltered_reward(env_groups)
        metrics[f"env/{env}/share"] = fmean(group.env == env for group in batch.groups)

    if filters_examples:
        total = sum(_unfiltered_reward(env_groups) * len(env_groups) for env_groups in by_env.values())
        metrics["reward/unfiltered"] = total / len(groups)
        metrics["groups/skipped"] = sum(group.skipped for group in groups)
        metrics["groups/replaced"] = len(replaced)
    return metrics


def rollouts_of(groups: Iterable[Group]) -> list[Rollout]:
    return [rollout for group in groups for rollout in group.rollouts]


def groups_by_env(groups: Iterable[Group]) -> dict[str, list[Group]]:
    by_env = defaultdict(list)
    for group in groups:
        by_env[group.env].append(group)
    return dict(by_env)


def mean_reward_parts(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Returns the mean of each reward function, over the rollouts that it has scored."""
    values = defaultdict(list)
    for rollout in rollouts:
        for name, value in rollout.reward_parts.items():
            values[name].append(value)
    return {name: fmean(scores) for name, scores in values.items()}


def _is_flat(group: Group) -> bool:
    """A group that a teacher has graded teaches whatever its rewards are, so it does not count as flat."""
    return group.flat and not group.always_teaches


def _staleness(rollout: Rollout, step: int) -> int:
    """Returns by how many versions the rollout's oldest turn lags the weights that this step trains."""
    oldest_version = min(turn.version for turn in rollout.turns)
    return step - 1 - oldest_version


def _env_metrics(groups: list[Group]) -> dict[str, float]:
    rollouts = rollouts_of(group.first_round for group in groups)
    metrics = {
        "reward": fmean(rollout.reward for rollout in rollouts),
        "flat": fmean(map(_is_flat, groups)),
        "truncated": fmean(rollout.truncated for rollout in rollouts),
        "length": fmean(rollout.sampled_tokens for rollout in rollouts),
        "turns": fmean(len(rollout.turns) for rollout in rollouts),
    }
    for name, mean in mean_reward_parts(rollouts).items():
        metrics[f"parts/{name}"] = mean
    return metrics


def _unfiltered_reward(groups: list[Group]) -> float:
    """Returns the mean reward had no example been skipped. A skipped one counts with the reward that it last had."""
    total = sum(group.first_round.mean + group.skipped_reward for group in groups)
    examples = sum(1 + group.skipped for group in groups)
    return total / examples
