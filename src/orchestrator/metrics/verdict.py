"""This module turns scored groups into a report: their figures, whether RL can learn from them, and if not, why."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from orchestrator.metrics.advice import advise
from orchestrator.metrics.batch_metrics import mean_reward_parts, rollouts_of
from orchestrator.metrics.env_facts import EnvFacts
from orchestrator.metrics.estimators import pass_at_k, wilson_interval
from orchestrator.metrics.replies import find_rambling, quote_rollout
from orchestrator.worker.protocol import Failure
from rl_core.messages import Group, Rollout

MIN_SIGNAL = 0.1  # the share of groups whose rewards must vary
# A lucky rollout or two must not pass for signal, so this many groups must vary too.
MIN_VARYING = 3
MIN_VARYING_WHEN_HARD = 8  # where the mean lies below the range that works
FEW_GROUPS = 8  # a smaller sample, such as a dry run's, cannot be held to MIN_VARYING
MANY_ERRORS = 0.1  # from this share of failed rollouts on, they are named as the cause
BROKEN_UNANSWERED = 0.5  # from this share of rollouts without a turn on, an eval is broken

# These are mean rewards, as shares of the reward's range.
TOO_HARD_BELOW = 0.05
TOO_EASY_ABOVE = 0.8
IDEAL_LOW = 0.3
IDEAL_HIGH = 0.7

REWARD_TOLERANCE = 1e-9
# A reward function with one of these words in its name judges a reply's form, and not whether it is right.
FORM_WORDS = {"format", "formatted", "formatting", "length", "regex", "xml", "xmlcount"}


class Cause(NamedTuple):
    name: str  # a key of ADVICE
    example: str
    evidence: str = ""  # a sentence that goes before the advice


@dataclass
class EvalReport:
    """Holds an eval's results, and words them for the terminal. Its fields are stored in `evals.jsonl`."""

    env: str
    examples: int
    rollouts: int  # all that it set out to make
    errors: float  # the share of the rollouts that failed
    missing: int = 0  # rollouts that an outage has taken. They count with the lowest reward
    reward_range: tuple[float, float] = (0.0, 1.0)  # the widest of its examples'
    truncated: float = 0.0  # a share of the rollouts
    reward: float | None = None  # the mean of the examples' means
    interval: tuple[float, float] | None = None  # 95%
    placing: str = ""  # a sentence on how the reward compares with the range that suits RL
    pass_at: dict[str, float] = field(default_factory=dict)
    signal: float | None = None  # the share of groups whose rewards vary
    reward_parts: dict[str, float] = field(default_factory=dict)
    reward_weights: dict[str, float] = field(default_factory=dict)  # a part that has none is only a metric
    verdict: str | None = None  # unknown without groups of two or more
    cause: str | None = None  # a key of ADVICE
    advice: str | None = None
    example: str = ""  # of that cause
    error: str = ""  # the commonest

    @property
    def is_flawed(self) -> bool:
        """Tells whether so many rollouts are missing or have failed that the reward supports no claim."""
        return self.missing > 0 or self.verdict == "broken"

    @property
    def predicts_trouble(self) -> bool:
        """Tells whether the verdict is that training would learn little here."""
        return self.verdict not in ("learnable", None)

    def figures(self) -> str:
        """Returns the numbers, in one line."""
        parts = [f"{self.examples} examples, {self.rollouts} rollouts"]
        if self.reward is not None and self.interval:
            lower, upper = self.interval
            parts.insert(0, f"reward {self.reward:.3f} (95%: {lower:.2f} to {upper:.2f})")
            parts += [f"pass@{k} {share:.0%}" for k, share in self.pass_at.items()]
        if self.signal is not None:
            parts.append(f"signal in {self.signal:.0%} of groups")
        parts += [f"{self.truncated:.0%} truncated", f"{self.errors:.0%} errors"]
        if self.missing:
            parts.append(f"INCOMPLETE: {self.missing:,} missing rollouts count with the lowest reward")
        return ", ".join(parts)

    def diagnosis(self) -> str:
        """Returns the verdict, its likely cause and what to do, in indented lines."""
        verdict = self.verdict or "none, since it takes two or more rollouts of each example"
        lines = [f"verdict: {verdict}. {self.placing}".strip()]
        if self.cause:
            lines += [f"likely cause: {self.cause}. {self.advice}", f"example: {self.example}"]
        if self.error and self.error != self.example:
            lines.append(f"commonest error: {self.error}")
        means = {name: f"{name} {mean:.3g}" for name, mean in self.reward_parts.items()}
        parts = [text for name, text in means.items() if name in self.reward_weights]
        metrics = [text for name, text in means.items() if name not in self.reward_weights]
        if len(parts) > 1:
            lines.append(f"parts: {', '.join(parts)}")
        if metrics:
            lines.append(f"other metrics: {', '.join(metrics)}")
        return "\n".join(f"  {line}" for line in lines)


def assess(env: str, groups: Sequence[Group], failures: Sequence[Failure], facts: EnvFacts | None = None) -> EvalReport:
    """Returns a report in which every rollout that the groups set out to make counts.

    It has pass@k only if the top of the reward's range is certain to be the full reward.
    """
    facts = facts or EnvFacts()
    rollouts = rollouts_of(groups)
    missing = sum(group.missing for group in groups)
    total = len(rollouts) + missing
    lows, highs = zip(*(group.reward_range for group in groups), strict=True)
    report = EvalReport(
        env,
        examples=len(groups),
        rollouts=total,
        errors=min(len(failures) / total, 1),
        missing=missing,
        reward_range=(min(lows), max(highs)),
        reward_weights=dict(facts.scale.weights),
    )
    cause = None
    if rollouts:
        _add_figures(report, groups, rollouts, facts.scale.is_certain)
        cause = _add_verdict(report, groups, facts)
    if failures:
        counts = Counter(failure.error for failure in failures)
        report.error = max(counts, key=counts.__getitem__)

    unanswered = missing + sum(not rollout.turns for rollout in rollouts)
    if unanswered >= BROKEN_UNANSWERED * total or all(rollout.error for rollout in rollouts):
        report.verdict = "broken"
        report.placing = ""
    if report.errors >= MANY_ERRORS:
        cause = Cause(_cause_of_failures(failures), report.error)
    if cause:
        report.cause = cause.name
        report.advice = f"{cause.evidence} {advise(cause.name, groups, facts)}".strip()
        report.example = cause.example
    return report


def normalised_reward(groups: Sequence[Group]) -> float:
    """Returns the mean reward, with each example's as a share of its own range."""
    shares = []
    for group in groups:
        low, high = group.reward_range
        shares.append((fmean(_rewards_with_missing(group)) - low) / (high - low))
    return fmean(shares)


def _rewards_with_missing(group: Group) -> list[float]:
    """Returns the group's rewards, and the lowest reward for each rollout that an outage has taken."""
    lowest, _ = group.reward_range
    return group.rewards + [lowest] * group.missing


def _add_figures(report: EvalReport, groups: Sequence[Group], rollouts: list[Rollout], range_is_certain: bool) -> None:
    low, high = report.reward_range
    width = high - low
    means = [fmean(_rewards_with_missing(group)) for group in groups]
    lower, upper = wilson_interval([(mean - low) / width for mean in means])
    report.reward = fmean(means)
    report.interval = (low + lower * width, low + upper * width)
    report.signal = _signal(groups)
    report.truncated = fmean(rollout.truncated for rollout in rollouts)
    report.reward_parts = mean_reward_parts(rollouts)
    if range_is_certain:
        group_size = max(len(_rewards_with_missing(group)) for group in groups)
        report.pass_at = {str(k): _mean_pass_at(k, groups) for k in sorted({1, group_size})}


def _mean_pass_at(k: int, groups: Sequence[Group]) -> float:
    """Returns pass@k, for which only a rollout with the full reward passes."""
    chances = []
    for group in groups:
        _, full_reward = group.reward_range
        rewards = _rewards_with_missing(group)
        misses = sum(reward < full_reward - REWARD_TOLERANCE for reward in rewards)
        chances.append(pass_at_k(k, len(rewards), misses))
    return fmean(chances)


def _add_verdict(report: EvalReport, groups: Sequence[Group], facts: EnvFacts) -> Cause | None:
    """Sets the verdict and the placing. Returns why the task does not suit RL well, if it does not."""
    form_parts = _form_parts(facts.scale.weights)
    judged = _without_parts(groups, form_parts, facts.scale.weights) if form_parts else groups
    if normalised_reward(judged) > TOO_EASY_ABOVE:  # the form is all that is left to learn, so it counts
        form_parts = []
        judged = groups

    normalised = normalised_reward(judged)
    report.verdict = _verdict(judged)
    report.placing = _describe_difficulty(judged, report.verdict, form_parts)
    if not facts.scale.is_certain:
        low, high = report.reward_range
        report.placing += (
            f" That takes {low:g} to {high:g} for the range. For pass@k, state the true one in the env's reward_range."
        )

    if normalised > TOO_EASY_ABOVE:
        if report.verdict == "learnable":
            return None
        return Cause("solved", _quote_best(groups))
    if normalised >= IDEAL_LOW and report.verdict != "no_signal":
        return None
    varying = sum(not group.flat for group in judged)
    only_form_varies = report.predicts_trouble and sum(not group.flat for group in groups) >= varying + MIN_VARYING
    return _cause_of_weak_rollouts(groups, report.verdict, only_form_varies, facts)


def _form_parts(weights: Mapping[str, float]) -> list[str]:
    """Returns the reward functions that judge a reply's form, unless the environment has no other."""
    names = [name for name in weights if FORM_WORDS.intersection(re.findall("[a-z]+", name.lower()))]
    return names if len(names) < len(weights) else []


def _without_parts(groups: Sequence[Group], left_out: list[str], weights: Mapping[str, float]) -> list[Group]:
    """Returns the groups as the other reward functions alone would have scored them."""
    kept = {name: weight for name, weight in weights.items() if name not in left_out}
    low = sum(min(weight, 0) for weight in kept.values())
    high = sum(max(weight, 0) for weight in kept.values())
    rescored = []
    for group in groups:
        rollouts = []
        for rollout in group.rollouts:
            reward = sum(weight * rollout.reward_parts.get(name, 0) for name, weight in kept.items())
            rollouts.append(replace(rollout, reward=reward))
        rescored.append(replace(group, rollouts=rollouts))
    rewards = [rollout.reward for rollout in rollouts_of(rescored)]
    reward_range = (min(low, *rewards), max(high, *rewards))
    return [replace(group, reward_range=reward_range) for group in rescored]


def _signal(groups: Sequence[Group]) -> float | None:
    varies = [not group.flat for group in groups if len(group.rollouts) > 1]
    return fmean(varies) if varies else None


def _verdict(groups: Sequence[Group]) -> str | None:
    signal = _signal(groups)
    if signal is None:
        return None
    normalised = normalised_reward(groups)
    min_varying = MIN_VARYING if len(groups) >= FEW_GROUPS else 1
    if normalised < TOO_HARD_BELOW:
        min_varying = MIN_VARYING_WHEN_HARD
    if signal >= MIN_SIGNAL and sum(not group.flat for group in groups) >= min_varying:
        return "learnable"
    if normalised < TOO_HARD_BELOW:
        return "too_hard"
    if normalised > TOO_EASY_ABOVE:
        return "too_easy"
    return "no_signal"


def _describe_difficulty(groups: Sequence[Group], verdict: str | None, left_out: list[str]) -> str:
    normalised = normalised_reward(groups)
    is_low = normalised < TOO_HARD_BELOW
    if IDEAL_LOW <= normalised <= IDEAL_HIGH:
        where = "within the 30-70% that is best for RL"
    elif TOO_HARD_BELOW <= normalised <= TOO_EASY_ABOVE:
        where = "within the 5-80% that works for RL; 30-70% is best"
    elif verdict == "learnable":
        varying = sum(not group.flat for group in groups)
        where = f"which is {'low' if is_low else 'high'}, but {varying} groups vary, and RL can learn from those"
    else:
        where = f"{'below' if is_low else 'above'} the 5-80% that works for RL"
    subject = f"Without {' and '.join(left_out)}, the mean" if left_out else "The mean"
    return f"{subject} is at {normalised:.0%} of the reward's range, {where}."


def _quote_best(groups: Sequence[Group]) -> str:
    best = max((group for group in groups if group.rollouts), key=lambda group: max(group.rewards))
    return quote_rollout(best, max(best.rollouts, key=lambda rollout: rollout.reward))


def _cause_of_weak_rollouts(
    groups: Sequence[Group], verdict: str | None, only_form_varies: bool, facts: EnvFacts
) -> Cause:
    """Returns why rewards are low or do not vary. A weak rollout is one that is not above the mean."""
    rewards = [rollout.reward for rollout in rollouts_of(groups)]
    mean = fmean(rewards)
    pairs = [(group, rollout) for group in groups for rollout in group.rollouts]
    weak = [(group, rollout) for group, rollout in pairs if rollout.reward <= mean + REWARD_TOLERANCE]

    truncated = [(group, rollout) for group, rollout in weak if rollout.truncated]
    if len(truncated) >= len(weak) / 2:
        rambling = find_rambling(groups, facts.wants_bare_answer)
        if not rambling:
            return Cause("cut_off", quote_rollout(*truncated[0]))
        evidence = f"Most replies that were cut off {rambling.evidence}."
        return Cause("rambling", quote_rollout(rambling.group, rambling.rollout), evidence)
    if only_form_varies:
        return Cause("format_only", _quote_best(groups))
    unparsed = [(group, rollout) for group, rollout in weak if not rollout.parsed]
    if len(unparsed) >= len(weak) / 2:
        return Cause("never_parsed", quote_rollout(*unparsed[0]))
    if verdict == "no_signal" and (_signal(groups) or 0) >= MIN_SIGNAL:
        return Cause("few_examples", _quote_best(groups))
    if verdict == "no_signal":
        return Cause("constant" if len(set(rewards)) == 1 else "alike", quote_rollout(*weak[0]))
    complete = [(group, rollout) for group, rollout in weak if rollout.parsed and not rollout.truncated]
    return Cause("wrong", quote_rollout(*complete[0]))


def _cause_of_failures(failures: Sequence[Failure]) -> str:
    if fmean(failure.blame == "outage" for failure in failures) >= 0.5:
        return "outage"
    if fmean(failure.in_reward for failure in failures) >= 0.5:
        return "reward_failing"
    return "rollouts_failing"
