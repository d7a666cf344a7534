"""From scored groups to a report: the figures, whether RL can learn from them, and if not, why."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, variance

from orchestrator.worker.protocol import Failure
from rl_core.messages import Group, Rollout

MIN_SIGNAL = 0.1
MANY_ERRORS, MOST_UNANSWERED = 0.1, 0.5
WORKS, BEST = (0.05, 0.8), (0.3, 0.7)  # mean rewards, as shares of the reward's range
Z = 1.96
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
    env: str
    examples: int
    rollouts: int  # all that it set out to make
    errors: float  # shares of the rollouts
    missing: int = 0  # rollouts that an outage has taken. They count with the lowest reward
    reward_range: tuple[float, float] = (0.0, 1.0)  # the widest of its examples'
    truncated: float = 0.0
    reward: float | None = None  # the mean of the examples' means
    interval: tuple[float, float] | None = None  # 95%
    placing: str = ""  # the reward against the usual advice
    pass_at: dict[str, float] = field(default_factory=dict)
    signal: float | None = None  # the share of groups whose rewards vary
    reward_parts: dict[str, float] = field(default_factory=dict)
    verdict: str | None = None  # unknown without groups of two or more
    cause: str | None = None  # a key of ADVICE
    example: str = ""  # of that cause
    error: str = ""  # the commonest

    def figures(self) -> str:
        parts = [f"{self.examples} examples, {self.rollouts} rollouts"]
        if self.reward is not None and self.interval:
            parts.insert(0, f"reward {self.reward:.3f} (95%: {self.interval[0]:.2f} to {self.interval[1]:.2f})")
            parts += [f"pass@{k} {share:.0%}" for k, share in self.pass_at.items()]
        if self.signal is not None:
            parts.append(f"signal in {self.signal:.0%} of groups")
        parts += [f"{self.truncated:.0%} truncated", f"{self.errors:.0%} errors"]
        if self.missing:
            parts.append(f"INCOMPLETE: {self.missing:,} missing rollouts count with the lowest reward")
        return ", ".join(parts)

    def diagnosis(self) -> str:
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
    """Every rollout that the groups set out to make counts. pass@k is given only if the range is certain."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    missing = sum(group.missing for group in groups)
    total = len(rollouts) + missing
    lows, highs = zip(*(group.reward_range for group in groups), strict=True)
    report = EvalReport(env, len(groups), total, min(len(failures) / total, 1), missing, (min(lows), max(highs)))
    if rollouts:
        _measure(report, groups, rollouts, range_is_certain)
        _diagnose(report, groups, rollouts)
    if failures:
        report.error = Counter(failure.error for failure in failures).most_common(1)[0][0]
    unanswered = missing + sum(not rollout.turns for rollout in rollouts)
    if unanswered >= MOST_UNANSWERED * total or all(rollout.error for rollout in rollouts):
        report.verdict, report.placing = "broken", ""
    if report.errors >= MANY_ERRORS:
        report.cause, report.example = _cause_of(failures), report.error
    return report


def _cause_of(failures: Sequence[Failure]) -> str:
    if fmean(failure.blame == "outage" for failure in failures) >= 0.5:
        return "outage"
    return "reward_failing" if fmean(failure.in_reward for failure in failures) >= 0.5 else "rollouts_failing"


def _all_rewards(group: Group) -> list[float]:
    return group.rewards + [group.reward_range[0]] * group.missing


def level_of(groups: Sequence[Group]) -> float:
    """The mean reward, with each example's as a share of its own range."""
    shares = []
    for group in groups:
        low, high = group.reward_range
        shares.append((fmean(_all_rewards(group)) - low) / (high - low))
    return fmean(shares)


def _measure(report: EvalReport, groups: Sequence[Group], rollouts: list[Rollout], range_is_certain: bool) -> None:
    low, high = report.reward_range
    means = [fmean(_all_rewards(group)) for group in groups]
    report.reward, report.placing = fmean(means), _placing(level_of(groups))
    lower, upper = _interval([(mean - low) / (high - low) for mean in means])
    report.interval = low + lower * (high - low), low + upper * (high - low)
    report.truncated = fmean(rollout.truncated for rollout in rollouts)
    report.reward_parts = part_means(rollouts)
    if range_is_certain:
        size = max(len(_all_rewards(group)) for group in groups)
        report.pass_at = {str(k): _pass_at(k, groups) for k in sorted({1, size})}
    else:
        report.placing += (
            f" That takes {low:g} to {high:g} for the range. For pass@k, state the true one in the env's reward_range."
        )


def _diagnose(report: EvalReport, groups: Sequence[Group], rollouts: list[Rollout]) -> None:
    level, rewards = level_of(groups), [rollout.reward for rollout in rollouts]
    if compared := [group for group in groups if len(group.rollouts) > 1]:
        report.signal = fmean(not group.flat for group in compared)
        otherwise = "too_hard" if level < WORKS[0] else "too_easy" if level > WORKS[1] else "no_signal"
        report.verdict = "learnable" if report.signal >= MIN_SIGNAL else otherwise
    shown = rollouts[0]
    if level > WORKS[1]:
        report.cause, shown = "solved", max(rollouts, key=lambda rollout: rollout.reward)
    elif level < BEST[0] or report.verdict == "no_signal":
        weak = [rollout for rollout in rollouts if rollout.reward <= fmean(rewards) + 1e-9]
        if len(cut := [rollout for rollout in weak if rollout.truncated]) >= len(weak) / 2:
            report.cause, shown = "cut_off", cut[0]
        elif len(unparsed := [rollout for rollout in weak if not rollout.parsed]) >= len(weak) / 2:
            report.cause, shown = "never_parsed", unparsed[0]
        elif report.verdict == "no_signal":
            report.cause = "constant" if len(set(rewards)) == 1 else "alike"
        else:
            report.cause, shown = "wrong", next(each for each in weak if each.parsed and not each.truncated)
    if report.cause:
        report.example = f"{_ending(shown.prompt)} -> {_ending(shown.completion)} (reward {shown.reward:g})"


def part_means(rollouts: Sequence[Rollout]) -> dict[str, float]:
    names = dict.fromkeys(name for rollout in rollouts for name in rollout.reward_parts)
    return {name: fmean(each.reward_parts[name] for each in rollouts if name in each.reward_parts) for name in names}


def _interval(means: list[float]) -> tuple[float, float]:
    """Wilson's, with the sample size at which coin flips would vary as much as these means in [0, 1] do."""
    level, spread = fmean(means), variance(means) / len(means) if len(means) > 1 else 0
    n = max(len(means), level * (1 - level) / spread) if spread > 1e-12 else len(means)
    centre = (level + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half = Z * math.sqrt(max(level * (1 - level), 0) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return max(centre - half, 0), min(centre + half, 1)


def _pass_at(k: int, groups: Sequence[Group]) -> float:
    """The chance that k of an example's rollouts, drawn without replacement, hold one with full reward."""
    chances = []
    for group in groups:
        rewards = _all_rewards(group)
        size, missed = len(rewards), sum(reward < group.reward_range[1] - 1e-9 for reward in rewards)
        chances.append(1 - math.comb(missed, min(k, size)) / math.comb(size, min(k, size)))
    return fmean(chances)


def _placing(level: float) -> str:
    if BEST[0] <= level <= BEST[1]:
        where = "within the 30-70% that is best for RL"
    elif WORKS[0] <= level <= WORKS[1]:
        where = "within the 5-80% that works for RL; 30-70% is best"
    else:
        where = f"{'below' if level < WORKS[0] else 'above'} the 5-80% that works for RL"
    return f"The mean is at {level:.0%} of the reward's range, {where}."


def _ending(messages: list[dict], length: int = 200) -> str:
    last = messages[-1] if messages else {}
    text = str(last.get("content") or last.get("reasoning_content") or last.get("tool_calls") or "")
    return repr(text if len(text) <= length else "..." + text[-length:])
