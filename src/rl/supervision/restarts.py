"""Whether a failure is met with a restart."""

from dataclasses import dataclass

from rl.services.commands import is_replica
from rl_core.errors import ExplainedError, RunError


@dataclass
class ServiceFailure:
    service: str
    text: str
    kind: type[ExplainedError] = RunError  # that is raised if the run ends with it
    final: bool = False  # it is explained, and a restart would change nothing
    cause: str = ""  # what tells it from other failures, if it may be a bug that returns at the same step
    stalled: bool = False
    follow_up: str = ""


class Restarts:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._streaks: dict[str, tuple[int, int]] = {}  # for each replica, and for the rest: from where, and how often
        self._causes: set[tuple[str, str, int]] = set()

    def refusal(self, failure: ServiceFailure, step: int, saved: int) -> str | None:
        """None allows a restart, and counts it. Else a sentence, which is empty if the failure says it all."""
        if failure.final or not self._limit:
            return ""
        alone = failure.service if is_replica(failure.service) else ""
        if failure.cause and (alone, failure.cause, step) in self._causes:
            return "The same happened at the same step before a restart, so the run ends."
        reached = step if alone else saved  # what a restart does not lose
        mark, times = self._streaks.get(alone, (-1, 0))
        if reached <= mark and times >= self._limit:
            return f"The run got no further in {times} restarts (max_restarts), so it ends."
        self._streaks[alone] = (reached, 1) if reached > mark else (mark, times + 1)
        self._causes.add((alone, failure.cause, step))
        return None
