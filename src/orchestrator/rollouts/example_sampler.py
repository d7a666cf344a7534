"""Which example comes next: environments in proportion to their weights, each shuffled afresh for every pass.

With difficulty filtering, an example whose last group was too easy or too hard is skipped in most later passes.
All chance follows from the seed and from a Supply, which is what a checkpoint keeps.
"""

import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rl_core.config import Buffer
from rl_core.messages import Group


@dataclass(frozen=True)
class Draw:
    number: int  # of the run's picks. It seeds the group's turns
    env: int
    row: int
    skipped: int = 0  # examples passed over on the way to this one
    skipped_reward: float = 0.0  # the sum of their last mean rewards


@dataclass
class EnvProgress:
    """How far one environment has come."""

    size: int
    weight: float
    position: int = 0  # in its passes, end to end
    taken: int = 0  # toward its share
    aside: dict[int, tuple[bool, float]] = field(default_factory=dict)  # by row: whether easy, and the last mean
    untrained: list[Draw] = field(default_factory=list)  # picked, but in no batch yet


class ExampleSampler:
    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int, buffer: Buffer) -> None:
        self._supplies = [EnvProgress(size, weight) for size, weight in zip(sizes, weights, strict=True)]
        self._seed, self._buffer = seed, buffer
        self._orders: dict[int, tuple[int, list[int]]] = {}  # by environment: a pass, and its rows
        self._untrained: dict[int, Draw] = {}
        self._owed: deque[Draw] = deque()  # that were in flight at the checkpoint
        self.picked = 0

    def take(self) -> Draw:
        if self._owed:
            return self._owed.popleft()
        env, supply = min(enumerate(self._supplies), key=lambda each: (each[1].taken + 0.5) / each[1].weight)
        supply.taken += 1
        pick = Draw(self.picked, env, self._next_row(env))
        while pick.skipped < supply.size and (aside := supply.aside.get(pick.row)):
            chance = self._buffer.easy_fraction if aside[0] else self._buffer.hard_fraction
            if random.Random(f"{self._seed}/{env}/revisit/{supply.position}").random() < chance:
                break
            pick = Draw(self.picked, env, self._next_row(env), pick.skipped + 1, pick.skipped_reward + aside[1])
        self.picked += 1
        self._untrained[pick.number] = pick
        return pick

    def note(self, pick: Draw, group: Group) -> None:
        if len(group.rollouts) < 2:  # it says nothing of the example
            return
        buffer, mean = self._buffer, group.mean
        easy = buffer.easy_threshold is not None and mean >= buffer.easy_threshold
        hard = buffer.hard_threshold is not None and mean <= buffer.hard_threshold
        if buffer.online_difficulty_filtering and group.flat and not (easy or hard):
            easy = mean > sum(group.reward_range) / 2
            hard = not easy
        if easy or hard:
            self._supplies[pick.env].aside[pick.row] = easy, mean
        else:
            self._supplies[pick.env].aside.pop(pick.row, None)

    def trained(self, number: int) -> None:
        del self._untrained[number]

    def replace(self, pick: Draw) -> None:
        """Its group will not be trained on, so its environment is owed another."""
        del self._untrained[pick.number]
        self._supplies[pick.env].taken -= 1

    def snapshot(self) -> list[EnvProgress]:
        untrained = self._untrained.values()
        return [
            replace(supply, aside=dict(supply.aside), untrained=[pick for pick in untrained if pick.env == env])
            for env, supply in enumerate(self._supplies)
        ]

    def restore(self, picked: int, stored: Sequence[EnvProgress | None]) -> None:
        """An environment with no stored supply starts at its beginning."""
        same_shares = [each and each.weight for each in stored] == [each.weight for each in self._supplies]
        for env, (supply, old) in enumerate(zip(self._supplies, stored, strict=True)):
            if old:
                supply.position, supply.taken = old.position, old.taken if same_shares else len(old.untrained)
                supply.aside = dict(old.aside) if self._buffer.filters else {}
                self._untrained |= {pick.number: replace(pick, env=env) for pick in old.untrained}
        self.picked, self._owed = picked, deque(pick for _, pick in sorted(self._untrained.items()))

    def _next_row(self, env: int) -> int:
        supply = self._supplies[env]
        epoch, place = divmod(supply.position, supply.size)
        supply.position += 1
        if env not in self._orders or self._orders[env][0] != epoch:
            rows = random.Random(f"{self._seed}/{env}/{epoch}").sample(range(supply.size), supply.size)
            self._orders[env] = epoch, rows
        return self._orders[env][1][place]
