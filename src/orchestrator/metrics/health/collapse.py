"""This module finds a collapse: training has narrowed the model to a few answers, or has lost most of its reward."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from orchestrator.metrics.estimators import wilson_interval
from orchestrator.metrics.health.env_history import EnvHistory, GroupAnswers
from orchestrator.metrics.health.series import standard_error
from orchestrator.metrics.replies import quote_end
from orchestrator.metrics.verdict import TOO_EASY_ABOVE

# A stark collapse shows in the smallest of these windows, and a milder one in a larger. They count groups.
ANSWER_WINDOWS = (16, 32, 64)
REWARD_WINDOWS = (16, 32, 64, 128)

NARROW_SHARE = 0.9  # of the rollouts, that give the few answers
NARROW_SHARE_AT_LEAST = 0.8  # the lower end of that share's interval
NARROWER_THAN_START = 0.15
# Where an environment does not say what is right, a narrow model counts as collapsed only with a reward below this,
# and with no real gain. A model that knows one of two labels gets half.
POOR_WITHOUT_ANSWERS = 0.4

GROUPS_BEFORE_FALL = 64
MIN_FALL = 0.1  # of the reward's range
FALL_STANDARD_ERRORS = 4.5  # this is high, since it is tested at every step

RECOVERY_GROUPS = 64
RECOVERY_GAIN = 0.2  # of the reward's range, after a narrowing
ANSWERS_SHOWN = 3
ANSWER_CHARACTERS_SHOWN = 60


class Narrowing(NamedTuple):
    answers: int
    in_words: str
    other_examples: float  # this share must need other answers. With fewer, the labels are merely few or imbalanced


NARROWINGS = (Narrowing(1, "one answer", 1 / 3), Narrowing(2, "two answers", 1 / 3), Narrowing(3, "three answers", 0.6))


class Collapse(NamedTuple):
    description: str  # whole sentences
    reward_to_recover: float
    groups_seen: int  # when it was found


def find_collapse(history: EnvHistory) -> Collapse | None:
    return _find_narrowing(history) or _find_fall(history)


def has_recovered(history: EnvHistory, collapse: Collapse) -> bool:
    if history.groups_seen < collapse.groups_seen + RECOVERY_GROUPS:
        return False
    return history.rewards.latest(RECOVERY_GROUPS).mean >= collapse.reward_to_recover and not find_collapse(history)


def describe_commonest(answers: Sequence[GroupAnswers]) -> str:
    """Returns a sentence with the commonest answers and their shares."""
    shown = _commonest(answers, ANSWERS_SHOWN)
    listed = [f"{quote_end(answer, ANSWER_CHARACTERS_SHOWN)} {share:.0%}" for answer, share in shown.items()]
    return f"The commonest answers to the last {len(answers)} examples: {', '.join(listed)}."


def _find_narrowing(history: EnvHistory) -> Collapse | None:
    recent = list(history.recent_answers)
    for groups in ANSWER_WINDOWS:
        window = recent[-int(history.rewards.latest(groups).groups) :]  # whole steps
        reward = fmean(each.reward for each in window)
        if len(window) < groups or reward > TOO_EASY_ABOVE:
            continue
        for narrowing in NARROWINGS:
            if _has_narrowed(history, window, narrowing.answers) and _cannot_be_right(history, window, narrowing):
                at_start = fmean(_shares(history.start_answers, narrowing.answers))
                description = (
                    f"It gives {narrowing.in_words} to nearly every example. {describe_commonest(window)} "
                    f"At the start, its commonest {narrowing.in_words.removeprefix('one ')} had {at_start:.0%}."
                )
                recovered = history.lowest_reward + (reward + RECOVERY_GAIN) * history.reward_width
                return Collapse(description, recovered, history.groups_seen)
    return None


def _has_narrowed(history: EnvHistory, window: list[GroupAnswers], count: int) -> bool:
    """Tells whether `count` answers now make up nearly all, where they did not at the start."""
    shares = _shares(window, count)
    share = fmean(shares)
    if share < NARROW_SHARE or wilson_interval(shares)[0] < NARROW_SHARE_AT_LEAST:
        return False

    start_shares = _shares(history.start_answers, count)
    return share >= fmean(start_shares) + NARROWER_THAN_START and share > wilson_interval(start_shares)[1]


def _cannot_be_right(history: EnvHistory, window: list[GroupAnswers], narrowing: Narrowing) -> bool:
    """Tells whether the task needs more answers than these few. A task with two labels needs only two."""
    if not any(history.right_answers):
        reward = fmean(each.reward for each in window)
        at_start = fmean(each.reward for each in history.start_answers)
        return reward < min(POOR_WITHOUT_ANSWERS, at_start + RECOVERY_GAIN)

    # The window may have met the same few labels by chance, or unusually many. So the whole run must agree with it.
    in_window = _needs_other_answer([each.right_answer for each in window], narrowing.answers)
    in_run = _needs_other_answer(list(history.right_answers), narrowing.answers)
    return min(fmean(in_window), wilson_interval(in_run)[0]) >= narrowing.other_examples


def _needs_other_answer(right_answers: list[str], count: int) -> list[float]:
    """Returns 1 for each example whose right answer is not among the `count` commonest, and 0 for each other."""
    commonest = dict(Counter(right_answers).most_common(count))
    return [float(answer not in commonest) for answer in right_answers]


def _commonest(answers: Sequence[GroupAnswers], count: int) -> dict[str, float]:
    """Returns the shares of the commonest answers. Each group counts the same, whatever its size."""
    totals: dict[str, float] = defaultdict(float)
    for group in answers:
        for answer, share in group.shares.items():
            totals[answer] += share / len(answers)
    return {answer: totals[answer] for answer in sorted(totals, key=totals.__getitem__, reverse=True)[:count]}


def _shares(answers: Sequence[GroupAnswers], count: int) -> list[float]:
    """Returns for each group the share of its rollouts that gave one of the `count` commonest answers."""
    commonest = _commonest(answers, count)
    return [min(sum(group.shares.get(answer, 0) for answer in commonest), 1) for group in answers]


def _find_fall(history: EnvHistory) -> Collapse | None:
    """Compares the latest reward with that just before it, for a sudden fall, and with the best, for a slow one."""
    for groups in REWARD_WINDOWS:
        now = history.rewards.latest(groups)
        for before in (history.rewards.before_latest(groups, GROUPS_BEFORE_FALL), history.best_reward):
            fall = before.mean - now.mean
            has_halved = history.normalised(now.mean) < history.normalised(before.mean) / 2
            least_fall = max(MIN_FALL * history.reward_width, FALL_STANDARD_ERRORS * standard_error(before, now))
            if has_halved and fall > least_fall:
                commonest = describe_commonest(list(history.recent_answers)[-int(now.groups) :])
                description = f"Its reward has fallen from {before.mean:.2f} to {now.mean:.2f}. {commonest}"
                return Collapse(description, before.mean - fall / 4, history.groups_seen)
    return None
