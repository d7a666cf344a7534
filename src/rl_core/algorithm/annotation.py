"""This module calls an algorithm's `annotate` on a finished group, and stores the values that it returns."""

import inspect
from typing import Any

from rl_core.algorithm.declaration import Hook
from rl_core.algorithm.shapes import WrongShape, spread_over_group
from rl_core.errors import RunError
from rl_core.messages import Group


class Annotator:
    """Holds an `annotate`, and the names of its values, which must be the same for every group."""

    def __init__(self, function: Hook) -> None:
        self._function = function
        self._names: list[str] | None = None

    async def annotate(self, group: Group, models: Any) -> None:
        """Puts each named value into `turn.values`, with one number for each sampled token."""
        result = self._function(group, models)
        if inspect.isawaitable(result):
            result = await result
        if not isinstance(result, dict) or not all(isinstance(name, str) for name in result):
            raise RunError(f"annotate must return a dict of values by their names. It returned {result!r:.100}")
        if self._names not in (None, sorted(result)):
            raise RunError(
                f"annotate must give all groups the same names. It gave {self._names}, and {sorted(result)}."
            )
        self._names = sorted(result)
        _store(result, group)


def _store(result: dict[str, Any], group: Group) -> None:
    for name, given in result.items():
        try:
            by_rollout = spread_over_group(given, group)
        except WrongShape as error:
            raise RunError(
                f'annotate must give "{name}" a finite number for each rollout. '
                f"In its place may stand a list by turn, and within that a list by token. {error}"
            ) from None
        for rollout, by_turn in zip(group.rollouts, by_rollout, strict=True):
            for turn, values in zip(rollout.turns, by_turn, strict=True):
                turn.values[name] = values
