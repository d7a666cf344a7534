"""This module turns scored groups into a report: their figures, whether RL can learn from them, and if not, why."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from orchestrator.metrics.batch_metrics import mean_reward_parts, rollouts_of
from orchestrator.metrics.estimators import pass_at_k, wilson_interval
from orchestrator.worker.protocol import Failure
from rl_core.messages import ChatMessage, Group, Rollout

MIN_SIGNAL = 0.1  # the share of groups whose rewards must vary
MANY_ERRORS = 0.1  # from this share of failed rollouts on, they are named as the cause
BROKEN_UNANSWERED = 0.5  # from this share of rollouts without a turn on, an eval is broken

# These are mean rewards, as shares of the reward's range.
TOO_HARD_BELOW = 0.05
TOO_EASY_ABOVE = 0.8
IDEAL_LOW = 0.3
IDEAL_HIGH = 0.7

REWARD_TOLERANCE = 1e-9
QUOTED_CHARACTERS = 200

ADVICE = {
    "reward_failing": "A reward function often fails, and then takes its worst value. If it fails on good replies too, "
    "mend it.",
    "rollouts_failing": "Rollouts often fail, and then take the lowest reward. Mend what the error names.",
    "outage": "A service kept failing, so rollouts are missing. Check that it is up, and within its rate limit.",
    "cut_off": "Most weak rollouts were cut off. Raise sampling.max_tokens and max_seq_len, ask for shorter answers, "
    "or set sampling.enable_thinking = false.",
    "never_parsed": "In most weak rollouts the parser found no answer. Show the format in the prompt with an example, "
    "add a small reward for the format, or loosen the parser.",
    "wrong": "The answers are complete, but wrong. Try a larger model, easier examples or partial credit; if the one "
    "below is right, mend the reward function.",
    "solved": "The model already solves this. Try harder examples, a stricter reward or a smaller model.",
    "constant": "Every rollout gets the same reward. Check that the reward depends on the completion.",
    "alike": "The rollouts of each example all score alike. Raise sampling.temperature or rollouts_per_example, "
    "or give partial credit.",
}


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
    verdict: str | None = None  # unknown without groups of two or more
    cause: str | None = None  # a key of ADVICE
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
            lines += [f"likely cause: {self.cause}. {ADVICE[self.cause]}", f"example: {self.example}"]
        if self.error and self.error != self.example:
            lines.append(f"commonest error: {self.error}")
        if len(self.reward_parts) > 1:
            lines.append("parts: " + ", ".join(f"{name} {mean:.3g}" for name, mean in self.reward_parts.items()))
        return "\n".join(f"  {line}" for line in lines)


def assess(env: str, groups: Sequence[Group], failures: Sequence[Failure], range_is_certain: bool = True) -> EvalReport:
    """Returns a report in which every rollout that the groups set out to make counts.

    It has pass@k only if `range_is_certain`, which says that the top of the reward's range is the full reward.
    """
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
    )
    if rollouts:
        _add_figures(report, groups, rollouts, range_is_certain)
        _add_verdict(report, groups, rollouts)
    if failures:
        counts = Counter(failure.error for failure in failures)
        report.error = max(counts, key=counts.__getitem__)

    unanswered = missing + sum(not rollout.turns for rollout in rollouts)
    if unanswered >= BROKEN_UNANSWERED * total or all(rollout.error for rollout in rollouts):
        report.verdict = "broken"
        report.placing = ""
    if report.errors >= MANY_ERRORS:
        report.cause = _cause_of_failures(failures)
        report.example = report.error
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
    report.placing = _describe_difficulty(normalised_reward(groups))
    report.truncated = fmean(rollout.truncated for rollout in rollouts)
    report.reward_parts = mean_reward_parts(rollouts)
    if range_is_certain:
        group_size = max(len(_rewards_with_missing(group)) for group in groups)
        report.pass_at = {str(k): _mean_pass_at(k, groups) for k in sorted({1, group_size})}
    else:
        report.placing += (
            f" That takes {low:g} to {high:g} for the range. For pass@k, state the true one in the env's reward_range."
        )


def _mean_pass_at(k: int, groups: Sequence[Group]) -> float:
    """Returns pass@k, for which only a rollout with the full reward passes."""
    chances = []
    for group in groups:
        _, full_reward = group.reward_range
        rewards = _rewards_with_missing(group)
        misses = sum(reward < full_reward - REWARD_TOLERANCE for reward in rewards)
        chances.append(pass_at_k(k, len(rewards), misses))
    return fmean(chances)


def _describe_difficulty(normalised: float) -> str:
    if IDEAL_LOW <= normalised <= IDEAL_HIGH:
        where = "within the 30-70% that is best for RL"
    elif TOO_HARD_BELOW <= normalised <= TOO_EASY_ABOVE:
        where = "within the 5-80% that works for RL; 30-70% is best"
    elif normalised < TOO_HARD_BELOW:
        where = "below the 5-80% that works for RL"
    else:
        where = "above the 5-80% that works for RL"
    return f"The mean is at {normalised:.0%} of the reward's range, {where}."


def _add_verdict(report: EvalReport, groups: Sequence[Group], rollouts: list[Rollout]) -> None:
    normalised = normalised_reward(groups)
    comparable = [group for group in groups if len(group.rollouts) > 1]
    if comparable:
        report.signal = fmean(not group.flat for group in comparable)
        report.verdict = _verdict(report.signal, normalised)

    if normalised > TOO_EASY_ABOVE:
        report.cause = "solved"
        report.example = _quote(max(rollouts, key=lambda rollout: rollout.reward))
    elif normalised < IDEAL_LOW or report.verdict == "no_signal":
        report.cause, example = _cause_of_weak_rollouts(rollouts, report.verdict)
        report.example = _quote(example)


def _verdict(signal: float, normalised: float) -> str:
    if signal >= MIN_SIGNAL:
        return "learnable"
    if normalised < TOO_HARD_BELOW:
        return "too_hard"
    if normalised > TOO_EASY_ABOVE:
        return "too_easy"
    return "no_signal"


def _cause_of_weak_rollouts(rollouts: list[Rollout], verdict: str | None) -> tuple[str, Rollout]:
    """Returns why rewards are low or do not vary, and a rollout that shows it. A weak one is not above the mean."""
    rewards = [rollout.reward for rollout in rollouts]
    mean = fmean(rewards)
    weak = [rollout for rollout in rollouts if rollout.reward <= mean + REWARD_TOLERANCE]

    truncated = [rollout for rollout in weak if rollout.truncated]
    if len(truncated) >= len(weak) / 2:
        return "cut_off", truncated[0]
    unparsed = [rollout for rollout in weak if not rollout.parsed]
    if len(unparsed) >= len(weak) / 2:
        return "never_parsed", unparsed[0]
    if verdict == "no_signal":
        cause = "constant" if len(set(rewards)) == 1 else "alike"
        return cause, rollouts[0]
    complete = [rollout for rollout in weak if rollout.parsed and not rollout.truncated]
    return "wrong", complete[0]


def _cause_of_failures(failures: Sequence[Failure]) -> str:
    if fmean(failure.blame == "outage" for failure in failures) >= 0.5:
        return "outage"
    if fmean(failure.in_reward for failure in failures) >= 0.5:
        return "reward_failing"
    return "rollouts_failing"


def _quote(rollout: Rollout) -> str:
    return f"{_quote_end(rollout.prompt)} -> {_quote_end(rollout.completion)} (reward {rollout.reward:g})"


def _quote_end(messages: list[ChatMessage]) -> str:
    """Returns the end of the last message, in quotes."""
    last = messages[-1] if messages else {}
    text = str(last.get("content") or last.get("reasoning_content") or last.get("tool_calls") or "")
    if len(text) > QUOTED_CHARACTERS:
        text = "..." + text[-QUOTED_CHARACTERS:]
    return repr(text)
