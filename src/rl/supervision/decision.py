"""Decides what follows a failure. It is a pure function, which one machine and a cluster's machines all use.

`monitor.py` describes the failure, and marks it as final if Tercet can explain it, or if it precedes the first step.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from rl.services.commands import is_replica, is_server
from rl_core.errors import ExplainedError, RunError


@dataclass(frozen=True)
class ServiceFailure:
    """Says that a service has crashed, exited or stalled."""

    service: str  # "trainer" also stands for a failure of the run as a whole, which a rollback would meet
    text: str
    error_type: type[ExplainedError] = RunError  # that is raised if the run ends with it
    final: bool = False  # it is explained, and a restart would change nothing
    cause: str = ""  # what tells it from other failures, if it may be a bug that returns at the same step
    can_still_save: bool = False  # whether the trainer and the orchestrator are both alive, as in a stall
    follow_up: str = ""


@dataclass(frozen=True)
class Situation:
    """Says where the run stands, and what is possible."""

    step: int
    saved_step: int
    max_restarts: int
    can_roll_back: bool = False  # an eval or a dry run has no checkpoint to go back to
    can_fall_back: bool = False  # another engine may take the place of one that has never worked
    can_spare_replica: bool = False


class Action(Enum):
    RESTART_REPLICA = auto()  # or the teacher. It gets its weights back, so no step is lost
    FALL_BACK = auto()  # a slower engine replaces it
    DROP_REPLICA = auto()  # the run goes on with the others
    ROLL_BACK = auto()  # the trainer and the orchestrator both start again from the newest checkpoint
    END_RUN = auto()


class Streak(NamedTuple):
    """Counts the restarts since the run last got further."""

    step: int = -1
    restarts: int = 0


@dataclass(frozen=True)
class RestartHistory:
    """Remembers the restarts of each replica, and those of the trainer and the orchestrator as one unit."""

    streaks: Mapping[str, Streak] = field(default_factory=dict)
    causes: frozenset[tuple[str, str, int]] = frozenset()  # the unit, the failure's cause, and the step


class Decision(NamedTuple):
    action: Action
    history: RestartHistory  # for the next decision
    reason: str = ""  # why there is no restart, if the failure does not say it all


def decide(failure: ServiceFailure, situation: Situation, history: RestartHistory) -> Decision:
    if is_server(failure.service):
        unit, restart = failure.service, Action.RESTART_REPLICA
        kept_step = situation.step  # that a restart does not lose
    else:
        unit, restart = "trainer", Action.ROLL_BACK
        kept_step = situation.saved_step

    streak = history.streaks.get(unit, Streak())
    if kept_step > streak.step:
        streak = Streak(kept_step, restarts=0)
    cause = (unit, failure.cause, situation.step)

    if failure.final or situation.max_restarts == 0:
        return _give_up(failure, situation, history)
    if failure.cause and cause in history.causes:
        reason = "The same happened at the same step before a restart, so the run ends."
        return _give_up(failure, situation, history, reason)
    if streak.restarts >= situation.max_restarts:
        reason = f"The run got no further in {streak.restarts} restarts (max_restarts), so it ends."
        return _give_up(failure, situation, history, reason)
    if restart is Action.ROLL_BACK and not situation.can_roll_back:
        return Decision(Action.END_RUN, history)

    streaks = {**history.streaks, unit: Streak(streak.step, streak.restarts + 1)}
    return Decision(restart, RestartHistory(streaks, history.causes | {cause}))


def _give_up(failure: ServiceFailure, situation: Situation, history: RestartHistory, reason: str = "") -> Decision:
    """A replica that is not restarted can be replaced, or done without. Any other service ends the run."""
    if is_replica(failure.service) and situation.can_fall_back:
        return Decision(Action.FALL_BACK, RestartHistory())  # the new engine starts with a clean record
    if is_replica(failure.service) and situation.can_spare_replica:
        return Decision(Action.DROP_REPLICA, history)
    return Decision(Action.END_RUN, history, reason)
