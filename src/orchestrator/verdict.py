"""From scored groups to a report: the figures, whether RL can learn from them, and if not, why."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, variance

from orchestrator.worker.protocol import Failed
from rl_core.messages import Group, Rollout

MIN_SIGNAL = 0.1
MANY_ERRORS, MOST_ERRORS = 0.1, 0.5
WORKS, BEST = (0.05, 0.8), (0.3, 0.7)  # mean rewards, as shares of the reward's range
Z = 1.96
LEFT_OUT = "Failed rollouts are left out of training and of these figures, which they may flatter."
ADVICE = {
    "reward_failing": "Mend the reward function; for a bad answer it must return a low reward, not raise. " + LEFT_OUT,
    "rollouts_failing": "Mend what the error names. " + LEFT_OUT,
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
class Report:
    env: str
    examples: int
    rollouts: int  # failed ones too
    errors: float  # shares of the rollouts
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
        return ", ".join([*parts, f"{self.truncated:.0%} truncated", f"{self.errors:.0%} errors"])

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


def assess(env: str, groups: Sequence[Group], failures: Sequence[Failed], reward_range: Sequence[float]) -> Report:
    scored = [group for group in groups if group.rollouts]
    rollouts = [rollout for group in scored for rollout in group.rollouts]
    total = len(rollouts) + len(failures)
    report = Report(env, len(groups), total, errors=len(failures) / total)
    if rollouts:
        _measure(report, scored, rollouts, reward_range)
    if failures:
        report.error = Counter(failure.error for failure in failures).most_common(1)[0][0]
    if report.errors >= MANY_ERRORS:
        in_reward = fmean(failure.in_reward for failure in failures) >= 0.5
        report.cause, report.example = "reward_failing" if in_reward else "rollouts_failing", report.error
    if report.errors >= MOST_ERRORS:
        report.verdict = "broken"
    return report


def _measure(report: Report, groups: list[Group], rollouts: list[Rollout], reward_range: Sequence[float]) -> None:
    rewards = [rollout.reward for rollout in rollouts]
    low, high = min(reward_range[0], *rewards), max(reward_range[1], *rewards)
    means = [(group.mean - low) / (high - low) for group in groups]
    level = fmean(means)
    report.reward, report.placing = fmean(group.mean for group in groups), _placing(level)
    if low < reward_range[0] - 1e-9 or high > reward_range[1] + 1e-9:
        report.placing += (
            f" That takes {low:g} to {high:g} for the range: state the true one in the env's reward_range."
        )
    lower, upper = _interval(means)
    report.interval = low + lower * (high - low), low + upper * (high - low)
    report.truncated = fmean(rollout.truncated for rollout in rollouts)
    report.reward_parts = part_means(rollouts)
    size = max(round(report.rollouts / report.examples), *(len(group.rollouts) for group in groups))
    report.pass_at = {str(k): _pass_at(k, groups, reward_range[1]) for k in sorted({1, size})}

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


def _pass_at(k: int, groups: list[Group], full: float) -> float:
    """The chance that k of an example's rollouts, drawn without replacement, hold one with full reward."""
    chances = []
    for group in groups:
        size, missed = len(group.rollouts), sum(rollout.reward < full - 1e-9 for rollout in group.rollouts)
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
