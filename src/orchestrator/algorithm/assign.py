"""This module loads the run's advantage function, and gives each rollout of a batch its advantage."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from rl_core.errors import RunError
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.messages import Group
from rl_core.plugins import PluginSource, bind

AssignAdvantages = Callable[[list[Group]], None]


def load_advantage(name: str, args: dict[str, Any], launch: Launch, reporter: Reporter) -> AssignAdvantages:
    """Returns a function that sets `rollout.advantage` throughout a batch's groups. The run keeps its source."""
    source = PluginSource.find("advantage", name)
    text = launch.saved_source("advantage") or source.read()
    function = bind("advantage", source.load(text), args)
    is_new_text = launch.folder.save_source("advantage", launch.step + 1, text)
    if is_new_text and launch.step:
        reporter.stage(f"advantage {name} has new source code from step {launch.step + 1} on")
    return partial(_assign, name, function)


def _assign(name: str, function: Callable[[list[Group]], Any], groups: list[Group]) -> None:
    result = function([_copy_for_function(group) for group in groups])
    advantages = _as_numbers(result, groups)
    if advantages is None:
        raise RunError(
            f'advantage "{name}" must return a list for each group, with a finite number for each rollout. '
            f"For {len(groups)} groups it returned {result!r:.300}"
        )
    for group, values in zip(groups, advantages, strict=True):
        for rollout, advantage in zip(group.rollouts, _rank_failures_last(group, values), strict=True):
            rollout.advantage = advantage


def _as_numbers(result: Any, groups: list[Group]) -> list[list[float]] | None:
    """Returns the function's result as floats, or None unless it has a finite number for each rollout."""
    try:
        rows = [list(map(float, row)) for row in result]
    except (TypeError, ValueError):
        return None
    if len(rows) != len(groups):
        return None
    for row, group in zip(rows, groups, strict=True):
        if len(row) != len(group.rollouts) or not all(map(math.isfinite, row)):
            return None
    return rows


def _copy_for_function(group: Group) -> Group:
    """The function may edit the rewards that it is given, and the logged ones must stay as they are."""
    rewards = _rank_failures_last(group, group.rewards)
    rollouts = [replace(rollout, reward=reward) for rollout, reward in zip(group.rollouts, rewards, strict=True)]
    return replace(group, rollouts=rollouts)


def _rank_failures_last(group: Group, values: list[float]) -> list[float]:
    """Lowers the value of each failed rollout to the lowest of the others, so that failing never pays."""
    pairs = list(zip(group.rollouts, values, strict=True))
    ceiling = min((value for rollout, value in pairs if not rollout.error), default=math.inf)
    return [min(value, ceiling) if rollout.error else value for rollout, value in pairs]
