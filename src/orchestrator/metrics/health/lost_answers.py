"""Finds the right answers that a model has stopped giving, such as one label of several.

Their examples earn nothing and their groups are flat, so more steps seldom bring such an answer back.
"""

from collections import defaultdict
from statistics import fmean

from orchestrator.metrics.health.env_history import EnvHistory

MIN_GROUPS = 5  # of the recent ones, that have this right answer
# These two are shares of the reward's range.
FAILS_BELOW = 0.15  # each of those groups. A reply's form may still earn a little
OTHERS_ABOVE = 0.6  # the mean of the other groups. Below it, a row of failures may be chance


def lost_answers(history: EnvHistory) -> str:
    """Returns a warning if the recent examples with some answer all fail, while the others mostly succeed."""
    groups = history.recent_answers
    rewards_by_answer = defaultdict(list)
    for group in groups:
        rewards_by_answer[group.right_answer].append(group.reward)

    lost = []
    for answer, rewards in rewards_by_answer.items():
        if answer and len(rewards) >= MIN_GROUPS and max(rewards) < FAILS_BELOW:
            lost.append(answer)
    others = [group.reward for group in groups if group.right_answer not in lost]
    if not lost or len(others) < len(groups) / 2 or fmean(others) < OTHERS_ABOVE:
        return ""
    return (
        f'on "{history.label}", the model fails whenever the answer is {" or ".join(map(repr, sorted(lost)))}. '
        f"That was so for {len(groups) - len(others)} of the last {len(groups)} examples, and on the others it scores "
        f"{fmean(others):.0%}. RL cannot reward what the model does not try. "
        "Run `rl sft` on a few rows of each answer, and start from its result."
    )
