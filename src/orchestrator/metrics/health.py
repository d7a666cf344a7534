"""This module watches a run for signs of trouble: batches without signal, a plateau, collapsing entropy, growing
truncation, and a growing mismatch between sampler and trainer."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median, variance
from typing import NamedTuple

from orchestrator.metrics.batch_metrics import groups_by_env
from orchestrator.metrics.verdict import TOO_EASY_ABOVE, assess, normalised_reward
from orchestrator.worker.protocol import Failure
from rl_core.events import Reporter
from rl_core.messages import Batch, Group, Metrics

# The numbers of steps that are averaged.
SHORT_WINDOW = 5
LONG_WINDOW = 25

FLAT_BATCHES_KEPT = 4  # for the verdict
NEARLY_SOLVED = 0.9  # a normalised reward
ENTROPY_COLLAPSE_FACTOR = 10
TRUNCATION_RISE = 0.2
MISMATCH_RISE_FACTOR = 5
HARMLESS_MISMATCH = 1e-3
HARMLESS_MISMATCH_WHEN_STALE = 0.05


class FlatBatch(NamedTuple):
    groups: list[Group]
    failures: dict[str, list[Failure]]  # by environment


class HealthMonitor:
    """Warns once of each symptom, and tells the loop when `max_flat_steps` batches in a row had no signal."""

    def __init__(self, max_flat_steps: int, reward_ranges: Mapping[str, Sequence[float]], reporter: Reporter) -> None:
        self._max_flat_steps = max_flat_steps
        self._reward_ranges = dict(reward_ranges)  # by environment
        self._reporter = reporter
        self._flat_steps = 0  # in a row
        self._flat_batches: deque[FlatBatch] = deque(maxlen=FLAT_BATCHES_KEPT)
        self._warned_topics: set[str] = set()
        # Each of these has a value for each step that reported one.
        self._normalised_rewards: list[float] = []
        self._entropies: list[float] = []
        self._truncated: list[float] = []
        self._mismatches: list[float] = []

    @property
    def has_no_signal(self) -> bool:
        return self._max_flat_steps > 0 and self._flat_steps >= self._max_flat_steps

    @property
    def is_solved(self) -> bool:
        """Tells whether the batches without signal had high rewards in every environment."""
        by_env = self._flat_groups_by_env()
        return bool(by_env) and all(normalised_reward(groups) > TOO_EASY_ABOVE for groups in by_env.values())

    def restore(self, rows: Iterable[Metrics]) -> None:
        """Takes in the steps from before a resume, without warning of them."""
        for row in rows:
            self._add_to_series(row)

    def note_batch(self, batch: Batch, failures: dict[str, list[Failure]]) -> None:
        for group in batch.groups:
            self._reward_ranges[group.env] = group.reward_range
        if any(map(_has_signal, batch.groups)):
            self._flat_steps = 0
            self._flat_batches.clear()
            return
        self._flat_steps += 1
        self._flat_batches.append(FlatBatch(batch.groups, failures))
        distinct_rewards = sorted({group.mean for group in batch.groups})
        rewards = ", ".join(f"{reward:g}" for reward in distinct_rewards[:4])
        self._reporter.warn(
            f"step {batch.step}: every group is flat (its rollouts all got one reward: {rewards}), so this step "
            "teaches nothing. If that lasts, the task is too hard or too easy for the model.",
            topic="flat",
        )

    def note_step(self, row: Metrics) -> None:
        self._add_to_series(row)
        warnings = symptoms(self._normalised_rewards, self._entropies, self._truncated)
        warnings |= rising_mismatch(self._mismatches, stale=bool(row["staleness/max"]))
        for topic, text in warnings.items():
            if topic not in self._warned_topics:
                self._warned_topics.add(topic)
                self._reporter.write("caveat", f"step {row['step']}: {text}")

    def diagnosis(self) -> str:
        """Says for each environment why its latest batches had no signal."""
        lines = [f"stopped after {self._flat_steps} steps in a row without signal (max_flat_steps)."]
        by_env = self._flat_groups_by_env()
        for env in self._reward_ranges:
            if env not in by_env:
                continue
            failures = [failure for batch in self._flat_batches for failure in batch.failures.get(env, [])]
            report = assess(env, by_env[env], failures)
            report.pass_at = {}  # these groups are no fair sample
            lines += [f'env "{env}": {report.figures()}', report.diagnosis()]
        return "\n".join(lines)

    def _flat_groups_by_env(self) -> dict[str, list[Group]]:
        return groups_by_env(group for batch in self._flat_batches for group in batch.groups)

    def _add_to_series(self, row: Metrics) -> None:
        for series, value in (
            (self._normalised_rewards, self._normalised_reward(row)),
            (self._entropies, row.get("entropy")),
            (self._truncated, row.get("rollouts/truncated")),
            (self._mismatches, row.get("mismatch_kl")),
        ):
            if value is not None:
                series.append(value)

    def _normalised_reward(self, row: Metrics) -> float | None:
        """Returns the mean over the step's environments of their rewards, each as a share of its range."""
        shares = []
        for env, (low, high) in self._reward_ranges.items():
            reward = row.get(f"env/{env}/reward_unfiltered", row.get(f"env/{env}/reward"))
            if reward is not None:
                shares.append((reward - low) / (high - low))
        return fmean(shares) if shares else None


def _has_signal(group: Group) -> bool:
    """An advantage such as the length penalty can tell the rollouts of a flat group apart."""
    return not group.flat or any(rollout.advantage for rollout in group.rollouts)


def symptoms(normalised_rewards: list[float], entropies: list[float], truncated: list[float]) -> dict[str, str]:
    """Returns a warning for each symptom that these series show, by topic."""
    warnings: dict[str, str] = {}
    # In a task that is all but solved, the reward may level off and the entropy may fall.
    if fmean(normalised_rewards[-SHORT_WINDOW:]) < NEARLY_SOLVED:
        warnings |= _plateau(normalised_rewards)
        warnings |= _entropy_collapse(entropies)
    warnings |= _rising_truncation(truncated)
    return warnings


def _plateau(rewards: list[float]) -> dict[str, str]:
    if len(rewards) < 2 * LONG_WINDOW:
        return {}
    recent = rewards[-LONG_WINDOW:]
    before = rewards[-2 * LONG_WINDOW : -LONG_WINDOW]
    standard_error = (variance(recent) / len(recent) + variance(before) / len(before)) ** 0.5
    if fmean(recent) - fmean(before) > standard_error:
        return {}
    return {
        "plateau": f"reward is on a plateau: the last {LONG_WINDOW} steps are not clearly better than the "
        f"{LONG_WINDOW} before. If most groups are flat, try [buffer] filtering; else a higher learning_rate or a "
        "larger batch."
    }


def _entropy_collapse(entropies: list[float]) -> dict[str, str]:
    if len(entropies) < 2 * SHORT_WINDOW:
        return {}
    first = fmean(entropies[:SHORT_WINDOW])
    recent = fmean(entropies[-SHORT_WINDOW:])
    if recent < first / ENTROPY_COLLAPSE_FACTOR:
        return {
            "entropy": f"entropy has collapsed, from {first:.2g} to {recent:.2g}, so rollouts hardly differ. "
            "Lower learning_rate, or raise sampling.temperature."
        }
    return {}


def _rising_truncation(truncated: list[float]) -> dict[str, str]:
    if len(truncated) < 2 * SHORT_WINDOW:
        return {}
    first = fmean(truncated[:SHORT_WINDOW])
    recent = fmean(truncated[-SHORT_WINDOW:])
    if recent > first + TRUNCATION_RISE:
        return {
            "truncation": f"truncation has climbed, from {first:.0%} to {recent:.0%} of rollouts. "
            "Raise sampling.max_tokens, or check that the reward does not favour length."
        }
    return {}


def rising_mismatch(mismatches: list[float], stale: bool) -> dict[str, str]:
    """Returns a warning, by topic, if mismatch_kl has lately stayed far above that of the first steps.

    The first steps show what rounding alone causes. Stale samples always add some.
    """
    if len(mismatches) <= SHORT_WINDOW:
        return {}
    recent = mismatches[-SHORT_WINDOW:]
    before = mismatches[:-SHORT_WINDOW]
    first = median(before[:SHORT_WINDOW])
    harmless = HARMLESS_MISMATCH_WHEN_STALE if stale else HARMLESS_MISMATCH
    if min(recent) < max(MISMATCH_RISE_FACTOR * first, harmless):
        return {}

    if stale:
        cause = "The weights probably move too far while a rollout waits: lower learning_rate or max_staleness."
    else:
        cause = (
            "No sample is stale, so they compute different things. Likely causes are lora.dropout, an adapter that "
            "has grown too large for bfloat16 (lower learning_rate), or a server that does not apply the adapter."
        )
    rise = f"mismatch_kl has risen from {first:.1g} to {fmean(recent):.1g}, for {SHORT_WINDOW} steps in a row."
    return {"mismatch": f"sampler and trainer disagree: {rise} {cause}"}
