"""This module keeps what the health checks need to know of one environment: how it began, and how it is now."""

from collections import Counter, deque
from collections.abc import Sequence
from statistics import fmean, pvariance
from typing import NamedTuple, Self

from orchestrator.metrics.env_facts import EnvFacts
from orchestrator.metrics.health.series import Average, Series
from orchestrator.metrics.replies import answer_of, right_answer_of
from orchestrator.metrics.verdict import normalised_reward
from rl_core.messages import Group, Metrics

START_GROUPS = 16  # the start lasts until it has this many: the baseline's, and then those of the first steps
RECENT_GROUPS = 64  # that are kept whole
ROLLOUTS_READ = 8  # of a group, for its answers
RIGHT_ANSWERS_KEPT = 512
BEST_WINDOW = 128  # groups. The best of many smaller windows would be mostly luck


class GroupAnswers(NamedTuple):
    """Says which answers the model gave to one example, and which it should have given."""

    shares: dict[str, float]  # of the group's rollouts, by answer
    right_answer: str
    reward: float  # as a share of its range

    @classmethod
    def of(cls, group: Group) -> Self:
        counts = Counter(answer_of(rollout) for rollout in group.rollouts[:ROLLOUTS_READ])
        shares = {answer: count / counts.total() for answer, count in counts.items()}
        return cls(shares, right_answer_of(group), normalised_reward([group]))


class EnvHistory:
    """Holds an environment's first and latest groups, and its reward and truncation at every step."""

    def __init__(self, label: str, facts: EnvFacts, reward_range: Sequence[float]) -> None:
        self.label = label
        self.facts = facts
        self.lowest_reward, self.highest_reward = reward_range
        self.start: list[Group] = []
        self.start_answers: list[GroupAnswers] = []
        self.recent: deque[Group] = deque(maxlen=RECENT_GROUPS)
        self.recent_answers: deque[GroupAnswers] = deque(maxlen=RECENT_GROUPS)
        self.right_answers: deque[str] = deque(maxlen=RIGHT_ANSWERS_KEPT)
        self.groups_seen = 0
        self.rewards = Series()
        self.truncated = Series()
        self.best_reward = Average(0, 0.0, 0.0)

    @property
    def reward_width(self) -> float:
        return self.highest_reward - self.lowest_reward

    @property
    def has_whole_start(self) -> bool:
        return len(self.start) >= START_GROUPS

    def normalised(self, reward: float) -> float:
        """Returns a reward as a share of the range. Rewards are kept raw, since the range may widen in a run."""
        return (reward - self.lowest_reward) / self.reward_width

    def add_baseline(self, groups: list[Group]) -> None:
        """Takes in the groups from before step 1. The series count them as a step."""
        self.add_to_start(groups)
        self.rewards.steps.append(_average([group.mean for group in groups]))
        self.truncated.steps.append(_average([_truncated_share(group) for group in groups]))

    def add_to_start(self, groups: list[Group]) -> None:
        groups = groups[:RECENT_GROUPS]
        self.start += groups
        self.start_answers += map(GroupAnswers.of, groups)
        self.right_answers.extend(map(right_answer_of, groups))

    def add_step(self, row: Metrics, groups: list[Group]) -> None:
        """Takes in a step's row, and the groups that this environment had in it."""
        self.groups_seen += len(groups)
        self.lowest_reward = min(self.lowest_reward, *(group.reward_range[0] for group in groups))
        self.highest_reward = max(self.highest_reward, *(group.reward_range[1] for group in groups))
        latest = groups[-RECENT_GROUPS:]
        answers = [GroupAnswers.of(group) for group in latest]
        self.recent.extend(latest)
        self.recent_answers.extend(answers)
        if self.has_whole_start:
            self.right_answers.extend(each.right_answer for each in answers)
        else:
            self.add_to_start(groups)

        # The row's reward allows for the examples that filtering has skipped, and the groups' own mean does not.
        self._add_reward(_average([group.mean for group in groups])._replace(mean=self._reward_in(row)))
        self.truncated.steps.append(_average([_truncated_share(group) for group in groups]))

    def recall_step(self, row: Metrics, groups_per_batch: int) -> None:
        """Takes in a step from before a resume. Its row holds no variances, so they are taken at their largest."""
        groups = groups_per_batch * (row.get(f"env/{self.label}/share") or 0)
        if not groups:
            return
        reward = self._reward_in(row)
        reward_variance = max((reward - self.lowest_reward) * (self.highest_reward - reward), 0)
        self._add_reward(Average(groups, reward, reward_variance))
        truncated = row.get(f"env/{self.label}/truncated") or 0
        self.truncated.steps.append(Average(groups, truncated, truncated * (1 - truncated)))

    def _reward_in(self, row: Metrics) -> float:
        return row.get(f"env/{self.label}/reward_unfiltered", row[f"env/{self.label}/reward"]) or 0.0

    def _add_reward(self, average: Average) -> None:
        self.rewards.steps.append(average)
        latest = self.rewards.latest(BEST_WINDOW)
        if self.best_reward.groups < BEST_WINDOW or latest.mean > self.best_reward.mean:
            self.best_reward = latest


def _average(values: list[float]) -> Average:
    return Average(len(values), fmean(values), pvariance(values))


def _truncated_share(group: Group) -> float:
    return fmean(rollout.truncated for rollout in group.rollouts)
