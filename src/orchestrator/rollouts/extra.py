"""A group that has found nothing gets extra rollouts, as in Reinforce-Ada (Xiong et al. 2025).

Without them, an answer that the model seldom gives at first is never rewarded, and soon it is never tried.
"""

from msgspec.structs import replace

from rl_core.messages import Group


def needs_extra_rollouts(group: Group) -> bool:
    """Tells whether a group is flat in the lower half of its reward's range."""
    if all(rollout.error for rollout in group.rollouts):  # more would most likely fail too, and perhaps slowly
        return False
    return group.flat and group.mean < sum(group.reward_range) / 2


def with_extra_rollouts(group: Group, extra: Group) -> Group:
    """Returns one group of both rounds. The extra rollouts are marked, so that the metrics can leave them out."""
    marked = [replace(rollout, extra=True) for rollout in extra.rollouts]
    return replace(extra, rollouts=group.rollouts + marked, missing=group.missing + extra.missing)
