"""Which example comes next: environments in proportion to their weights, each shuffled afresh for every pass.

With difficulty filtering, an example whose last group was too easy or too hard is skipped in most later passes.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from rl_core.config import Buffer
from rl_core.messages import Group


@dataclass
class Pick:
    env: int
    row: int
    skipped: int = 0  # examples passed over on the way to this one
    skipped_reward: float = 0.0  # the sum of their last mean rewards


class Examples:
    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int, buffer: Buffer) -> None:
        self._sizes, self._weights, self._buffer = sizes, weights, buffer
        self._rows = [_shuffled(size, f"{seed}/{env}") for env, size in enumerate(sizes)]
        self._taken = [0] * len(sizes)
        self._aside: dict[tuple[int, int], tuple[float, float]] = {}  # the chance of a revisit, and the last mean
        self._random = random.Random(seed)

    def take(self) -> Pick:
        env = min(range(len(self._sizes)), key=lambda env: (self._taken[env] + 0.5) / self._weights[env])
        self._taken[env] += 1
        pick = Pick(env, next(self._rows[env]))
        while pick.skipped < self._sizes[env] and (aside := self._aside.get((env, pick.row))):
            if self._random.random() < aside[0]:
                break
            pick = Pick(env, next(self._rows[env]), pick.skipped + 1, pick.skipped_reward + aside[1])
        return pick

    def note(self, pick: Pick, group: Group, reward_range: Sequence[float]) -> None:
        if len(group.rollouts) < 2:  # it says nothing of the example
            return
        buffer, mean = self._buffer, group.mean
        easy = buffer.easy_threshold is not None and mean >= buffer.easy_threshold
        hard = buffer.hard_threshold is not None and mean <= buffer.hard_threshold
        if buffer.online_difficulty_filtering and group.flat and not (easy or hard):
            easy = mean > sum(reward_range) / 2
            hard = not easy
        if easy or hard:
            self._aside[pick.env, pick.row] = buffer.easy_fraction if easy else buffer.hard_fraction, mean
        else:
            self._aside.pop((pick.env, pick.row), None)

    def replace(self, pick: Pick) -> None:
        """Its group will not be trained on, so its environment is owed another."""
        self._taken[pick.env] -= 1


def _shuffled(size: int, seed: str) -> Iterator[int]:
    for epoch in count():
        yield from random.Random(f"{seed}/{epoch}").sample(range(size), size)
