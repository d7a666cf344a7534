"""This module calls an advantage function on a batch's groups, and stores its result in their rollouts."""

import inspect
import math
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from rl_core.algorithm.declaration import Hook
from rl_core.algorithm.shapes import ByTurn, WrongShape, as_list, spread_over_group
from rl_core.algorithm.state import State, checked_state
from rl_core.errors import RunError
from rl_core.messages import Group, Rollout


class Estimator:
    """Holds an advantage function, and the state that it keeps if it has a parameter of that name."""

    def __init__(self, name: str, function: Hook) -> None:
        """`function` has its args filled in."""
        self.name = name
        self.state: State = {}
        self._function = function
        self._keeps_state = "state" in inspect.signature(function).parameters

    def assign(self, groups: list[Group]) -> None:
        """Sets the advantage of each rollout, and those of its turns where they differ."""
        keywords = {"state": self.state} if self._keeps_state else {}
        result = self._function([_copy_for_function(group) for group in groups], **keywords)
        for group, advantages in zip(groups, self._spread(result, groups), strict=True):
            for rollout, by_turn in zip(group.rollouts, _rank_failures_last(group, advantages), strict=True):
                _store(rollout, by_turn)
        self.state = checked_state(self.state, f'advantage "{self.name}"')

    def _spread(self, result: Any, groups: list[Group]) -> list[list[ByTurn]]:
        try:
            rows = as_list(result, len(groups), "groups")
            return [spread_over_group(row, group) for row, group in zip(rows, groups, strict=True)]
        except WrongShape as error:
            raise RunError(
                f'advantage "{self.name}" must return a list for each group, with a finite number for each rollout. '
                f"In its place may stand a list by turn, and within that a list by token. {error}"
            ) from None


def _copy_for_function(group: Group) -> Group:
    """The function may edit the rewards that it is given, and the logged ones must stay as they are."""
    ceiling = min((rollout.reward for rollout in group.rollouts if not rollout.error), default=math.inf)
    rollouts = []
    for rollout in group.rollouts:
        reward = min(rollout.reward, ceiling) if rollout.error else rollout.reward
        rollouts.append(replace(rollout, reward=reward, turns=[replace(turn) for turn in rollout.turns]))
    return replace(group, rollouts=rollouts)


def _rank_failures_last(group: Group, advantages: list[ByTurn]) -> list[ByTurn]:
    """Lowers each failed rollout's mean advantage to the lowest of the others, so that failing never pays."""
    pairs = list(zip(group.rollouts, advantages, strict=True))
    if not any(rollout.error for rollout in group.rollouts):
        return advantages
    ceiling = min((_mean(by_turn) for rollout, by_turn in pairs if not rollout.error), default=math.inf)
    ranked = []
    for rollout, by_turn in pairs:
        mean = _mean(by_turn)
        is_too_high = rollout.error and mean > ceiling
        ranked.append([[value - mean + ceiling for value in turn] for turn in by_turn] if is_too_high else by_turn)
    return ranked


def _mean(by_turn: ByTurn) -> float:
    """Is exact where all tokens have one value."""
    values = [value for turn in by_turn for value in turn]
    return values[0] if len(set(values)) == 1 else fmean(values)


def _store(rollout: Rollout, by_turn: ByTurn) -> None:
    rollout.advantage = _mean(by_turn)
    are_all_alike = all(set(turn) == {rollout.advantage} for turn in by_turn)
    for turn, of_turn in zip(rollout.turns, by_turn, strict=True):
        turn.advantages = [] if are_all_alike else of_turn
