"""Loads the run's advantage function, and gives each rollout of a batch its advantage."""

import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from rl_core.errors import RunError
from rl_core.events import Reporter
from rl_core.functions import Source, bind
from rl_core.messages import Group
from rl_core.service import Launch

Assign = Callable[[list[Group]], None]


def load_advantage(name: str, args: dict[str, Any], launch: Launch, reporter: Reporter) -> Assign:
    source = Source.find("advantage", name)
    function = bind("advantage", source.load(text := launch.saved_source("advantage") or source.read()), args)
    if launch.folder.save_source("advantage", launch.step + 1, text) and launch.step:
        reporter.stage(f"the edited advantage trains from step {launch.step + 1} on")

    def assign(groups: list[Group]) -> None:
        # It may edit the rewards that it is given, and the logged ones must stay as they are.
        copies = [replace(group, rollouts=list(map(replace, group.rollouts))) for group in groups]
        result, sizes = function(copies), [len(group.rollouts) for group in groups]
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
            for rollout, advantage in zip(group.rollouts, row, strict=True):
                rollout.advantage = advantage

    return assign
