"""Counts and shows failed rollouts, and ends a run in which an environment does nothing but fail."""

import logging
import re
from collections import Counter

from orchestrator.worker.protocol import Failure
from rl_core.errors import RunError
from rl_core.events import Reporter
from rl_core.messages import Group

# Generous, since failures return sooner than successes and so arrive in runs.
MIN_FAILED_GROUPS = 32

logger = logging.getLogger(__name__)


class FailureCounter:
    def __init__(self, reporter: Reporter, groups_in_flight: int) -> None:
        self._reporter = reporter
        self._limit = max(MIN_FAILED_GROUPS, 2 * groups_in_flight)
        self._streaks: Counter[str] = Counter()
        self._recent: list[tuple[str, Failure]] = []

    def note(self, group: Group, failures: list[Failure]) -> None:
        self._recent += [(group.env, failure) for failure in failures]
        for failure in failures:
            where = f'env "{group.env}", example {group.example_id}'
            logger.error("%s: %s\n%s", where, failure.error, failure.details)
            topic = group.env + re.sub(r"\d+", "", failure.error.partition(": ")[0])
            fate = "failed, which counts against it" if failure.blame == "model" else "met an outage, and is left out"
            self._reporter.warn(f"{where}: a rollout {fate}: {failure.error}", topic)
        works = len(group.rollouts) > 1 and not all(rollout.error for rollout in group.rollouts)
        self._streaks[group.env] = 0 if works else self._streaks[group.env] + 1
        if self._streaks[group.env] >= self._limit:
            last = failures[-1]
            raise RunError(
                f'env "{group.env}": {self._limit} groups in a row have failed. '
                f"The last error: {last.error}\n{last.details}"
            )

    def take(self) -> list[tuple[str, Failure]]:
        """The rollouts that failed since this was last called, each with its environment."""
        recent, self._recent = self._recent, []
        return recent
