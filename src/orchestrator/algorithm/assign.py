"""Loads the run's advantage function, and gives each rollout of a batch its advantage."""

import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from rl_core.errors import RunError
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.messages import Group
from rl_core.plugins import PluginSource, bind

Assign = Callable[[list[Group]], None]


def load_advantage(name: str, args: dict[str, Any], launch: Launch, reporter: Reporter) -> Assign:
    source = PluginSource.find("advantage", name)
    function = bind("advantage", source.load(text := launch.saved_source("advantage") or source.read()), args)
    if launch.folder.save_source("advantage", launch.step + 1, text) and launch.step:
        reporter.stage(f"the edited advantage trains from step {launch.step + 1} on")

    def assign(groups: list[Group]) -> None:
        result, sizes = function(list(map(_copy_for_ranking, groups))), [len(group.rollouts) for group in groups]
        try:
            rows = [[float(value) for value in row] for row in result]
        except (TypeError, ValueError):
            rows = []
        if [len(row) for row in rows] != sizes or not all(math.isfinite(value) for row in rows for value in row):
            raise RunError(
                f'advantage "{name}" must return a list for each group, with a finite number for each rollout. '
                f"For {len(groups)} groups it returned {result!r:.300}"
            )
        for group, row in zip(groups, rows, strict=True):
            for rollout, advantage in zip(group.rollouts, _failures_last(group, row), strict=True):
                rollout.advantage = advantage

    return assign


def _copy_for_ranking(group: Group) -> Group:
    """The function may edit the rewards that it is given, and the logged ones must stay as they are."""
    rewards = _failures_last(group, group.rewards)
    return replace(
        group, rollouts=[replace(each, reward=reward) for each, reward in zip(group.rollouts, rewards, strict=True)]
    )


def _failures_last(group: Group, values: list[float]) -> list[float]:
    """Lowers the value of each failed rollout to the lowest of the others, so that failing never pays."""
    pairs = list(zip(group.rollouts, values, strict=True))
    ceiling = min((value for rollout, value in pairs if not rollout.error), default=math.inf)
    return [min(value, ceiling) if rollout.error else value for rollout, value in pairs]
