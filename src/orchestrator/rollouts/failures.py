"""This module counts and shows failed rollouts, and ends a run in which an environment does nothing but fail."""

import logging
import re
from collections import Counter, defaultdict

from orchestrator.worker.protocol import Failure
from rl_core.errors import RunError
from rl_core.events import Reporter
from rl_core.messages import Group

# It is generous, since failures return sooner than successes and so arrive in streaks.
MIN_FAILED_GROUPS = 32

logger = logging.getLogger(__name__)


class FailureCounter:
    """Reports each failed rollout, and raises when too many groups of one environment have failed in a row."""

    def __init__(self, reporter: Reporter, groups_in_flight: int, least_size: int) -> None:
        """A group with fewer than `least_size` rollouts cannot be trained on."""
        self._least_size = least_size
        self._reporter = reporter
        self._max_streak = max(MIN_FAILED_GROUPS, 2 * groups_in_flight)
        self._streaks: Counter[str] = Counter()  # of failed groups, by environment
        self._recent: dict[str, list[Failure]] = defaultdict(list)  # by environment

    def note(self, group: Group, failures: list[Failure]) -> None:
        for failure in failures:
            self._recent[group.env].append(failure)
            self._report(group, failure)

        has_success = any(not rollout.error for rollout in group.rollouts)
        if has_success and len(group.rollouts) >= self._least_size:
            self._streaks[group.env] = 0
            return
        self._streaks[group.env] += 1
        if self._streaks[group.env] >= self._max_streak:
            last = failures[-1]
            raise RunError(
                f'env "{group.env}": {self._max_streak} groups in a row have failed. '
                f"The last error: {last.error}\n{last.details}"
            )

    def take_recent(self) -> dict[str, list[Failure]]:
        """Returns the failures since this was last called, by environment."""
        recent = dict(self._recent)
        self._recent.clear()
        return recent

    def _report(self, group: Group, failure: Failure) -> None:
        where = f'env "{group.env}", example {group.example_id}'
        logger.error("%s: %s\n%s", where, failure.error, failure.details)
        # Errors that differ only in their numbers, or in the detail after the colon, are one warning that repeats.
        headline, _, _ = failure.error.partition(": ")
        topic = group.env + re.sub(r"\d+", "", headline)
        fate = "failed, which counts against it" if failure.blame == "model" else "met an outage, and is left out"
        self._reporter.warn(f"{where}: a rollout {fate}: {failure.error}", topic)
