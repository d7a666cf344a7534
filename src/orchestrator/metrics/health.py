"""Watches a run's course: batches without signal, a plateau, collapsing entropy, truncation and mismatch."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median, variance

from orchestrator.metrics.verdict import WORKS, assess, level_of
from orchestrator.worker.protocol import Failure
from rl_core.events import Reporter
from rl_core.messages import Batch, Metrics

SHORT, LONG = 5, 25  # steps that are averaged
BATCHES_KEPT = 4  # for the verdict


class HealthMonitor:
    def __init__(self, max_flat_steps: int, reward_ranges: Mapping[str, Sequence[float]], reporter: Reporter) -> None:
        self._limit, self._ranges, self._reporter = max_flat_steps, dict(reward_ranges), reporter
        self._flat_steps = 0
        self._flat: deque[tuple[Batch, list[tuple[str, Failure]]]] = deque(maxlen=BATCHES_KEPT)
        self._series: dict[str, list[float]] = {"level": [], "entropy": [], "rollouts/truncated": []}
        self._mismatches: list[float] = []
        self._warned: set[str] = set()

    @property
    def without_signal(self) -> bool:
        return 0 < self._limit <= self._flat_steps

    @property
    def is_solved(self) -> bool:
        """Whether the batches without signal had high rewards in every environment."""
        groups = [group for batch, _ in self._flat for group in batch.groups]
        by_env = ([group for group in groups if group.env == env] for env in {group.env for group in groups})
        return bool(groups) and all(level_of(own) > WORKS[1] for own in by_env)

    def note_batch(self, batch: Batch, failed: list[tuple[str, Failure]]) -> None:
        self._ranges |= {group.env: group.reward_range for group in batch.groups}
        if not all(group.flat and not any(each.advantage for each in group.rollouts) for group in batch.groups):
            self._flat_steps = 0
            self._flat.clear()
            return
        self._flat_steps += 1
        self._flat.append((batch, failed))
        rewards = ", ".join(f"{reward:g}" for reward in sorted({group.mean for group in batch.groups})[:4])
        self._reporter.warn(
            f"step {batch.step}: every group is flat (its rollouts all got one reward: {rewards}), so this step "
            "teaches nothing. If that lasts, the task is too hard or too easy for the model.",
            topic="flat",
        )

    def diagnosis(self) -> str:
        lines = [f"stopped after {self._flat_steps} steps in a row without signal (max_flat_steps)."]
        for env in self._ranges:
            if groups := [group for batch, _ in self._flat for group in batch.groups if group.env == env]:
                failures = [failure for _, failed in self._flat for label, failure in failed if label == env]
                report = assess(env, groups, failures)
                report.pass_at = {}  # these groups are no fair sample
                lines += [f'env "{env}": {report.figures()}', report.diagnosis()]
        return "\n".join(lines)

    def recall(self, rows: Iterable[Metrics]) -> None:
        """The steps before a resume."""
        for row in rows:
            self._add(row)

    def note_step(self, row: Metrics) -> None:
        self._add(row)
        found = symptoms(*self._series.values()) | rising_mismatch(self._mismatches, bool(row["staleness/max"]))
        for topic, text in found.items():
            if topic not in self._warned:
                self._warned.add(topic)
                self._reporter.write("caveat", f"step {row['step']}: {text}")

    def _add(self, row: Metrics) -> None:
        levels = [
            (reward - low) / (high - low)
            for env, (low, high) in self._ranges.items()
            if (reward := row.get(f"env/{env}/reward_unfiltered", row.get(f"env/{env}/reward"))) is not None
        ]
        for name, values in self._series.items():
            if (value := fmean(levels) if name == "level" and levels else row.get(name)) is not None:
                values.append(value)
        if (mismatch := row.get("mismatch_kl")) is not None:
            self._mismatches.append(mismatch)


def symptoms(levels: list[float], entropies: list[float], truncated: list[float]) -> dict[str, str]:
    """`levels` are rewards as shares of their range. A task that is all but solved may level off."""
    found = {}
    unsolved = fmean(levels[-SHORT:]) < 0.9
    if unsolved and len(levels) >= 2 * LONG and not _is_higher(levels[-LONG:], levels[-2 * LONG : -LONG]):
        found["plateau"] = (
            f"reward is on a plateau: the last {LONG} steps are not clearly better than the {LONG} before. "
            "If most groups are flat, try [buffer] filtering; else a higher learning_rate or a larger batch."
        )
    if (
        unsolved
        and len(entropies) >= 2 * SHORT
        and (now := fmean(entropies[-SHORT:])) < (first := fmean(entropies[:SHORT])) / 10
    ):
        found["entropy"] = (
            f"entropy has collapsed, from {first:.2g} to {now:.2g}, so rollouts hardly differ. "
            "Lower learning_rate, or raise sampling.temperature."
        )
    if len(truncated) >= 2 * SHORT and (now := fmean(truncated[-SHORT:])) > (first := fmean(truncated[:SHORT])) + 0.2:
        found["truncation"] = (
            f"truncation has climbed, from {first:.0%} to {now:.0%} of rollouts. "
            "Raise sampling.max_tokens, or check that the reward does not favour length."
        )
    return found


def rising_mismatch(mismatches: list[float], stale: bool) -> dict[str, str]:
    """The first steps show what rounding alone causes. Stale samples always add some."""
    if len(mismatches) <= SHORT:
        return {}
    first, recent = median(mismatches[:-SHORT][:SHORT]), mismatches[-SHORT:]
    if min(recent) < max(5 * first, 0.05 if stale else 1e-3):
        return {}
    cause = (
        "The weights probably move too far while a rollout waits: lower learning_rate or max_staleness."
        if stale
        else "No sample is stale, so they compute different things. Likely causes are lora.dropout, an adapter that "
        "has grown too large for bfloat16 (lower learning_rate), or a server that does not apply the adapter."
    )
    rise = f"mismatch_kl has risen from {first:.1g} to {fmean(recent):.1g}, for {SHORT} steps in a row."
    return {"mismatch": f"sampler and trainer disagree: {rise} {cause}"}


def _is_higher(these: list[float], those: list[float]) -> bool:
    """By more than the difference's standard error."""
    return fmean(these) - fmean(those) > (variance(these) / len(these) + variance(those) / len(those)) ** 0.5
