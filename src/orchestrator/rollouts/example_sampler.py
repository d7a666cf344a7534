"""This module decides which example comes next. It draws from the environments in proportion to their weights, and
shuffles each afresh for every epoch.

With difficulty filtering, an example whose last group was too easy or too hard is skipped in most later epochs.
All randomness follows from the seed and from each environment's `EnvProgress`, which is what a checkpoint keeps.
"""

import random
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from rl_core.config import Buffer
from rl_core.messages import Group


class Draw(Struct, frozen=True):
    """One example that was drawn for training."""

    number: int  # of the run's draws. It seeds the group's turns
    env: int
    row: int
    skipped: int = 0  # examples passed over on the way to this one
    skipped_reward: float = 0.0  # the sum of their last mean rewards


class FilteredExample(NamedTuple):
    is_easy: bool  # or else hard
    mean_reward: float  # of its last group


class EnvProgress(Struct):
    """Says how far one environment has come. Checkpoints store it, with some fields under another `name`."""

    size: int
    weight: float
    position: int = 0  # in its epochs, end to end
    taken: int = 0  # draws that count toward its share
    filtered: dict[int, FilteredExample] = field(default_factory=dict, name="aside")  # by row
    in_flight: list[Draw] = field(default_factory=list, name="untrained")  # filled in a snapshot only


class EpochOrder(NamedTuple):
    epoch: int
    rows: list[int]


class ExampleSampler:
    """Draws training examples, and tracks each draw until it is in a batch or has been discarded."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int, buffer: Buffer) -> None:
        self._envs = [EnvProgress(size, weight) for size, weight in zip(sizes, weights, strict=True)]
        self._seed = seed
        self._buffer = buffer
        self._orders: dict[int, EpochOrder] = {}  # the current one of each environment
        self._in_flight: dict[int, Draw] = {}  # drawn, but in no batch yet. By number
        self._to_repeat: deque[Draw] = deque()  # those that were in flight at the checkpoint
        self.draw_count = 0

    def draw(self) -> Draw:
        if self._to_repeat:
            return self._to_repeat.popleft()
        env = self._furthest_behind()
        self._envs[env].taken += 1
        draw = self._draw_from(env)
        self.draw_count += 1
        self._in_flight[draw.number] = draw
        return draw

    def note_rewards(self, draw: Draw, group: Group) -> None:
        """Filters the example out if its group was too easy or too hard, and lets it back in if not."""
        if len(group.rollouts) < 2:  # it says nothing of the example
            return
        buffer = self._buffer
        mean = group.mean
        filtered = self._envs[draw.env].filtered
        if buffer.easy_threshold is not None and mean >= buffer.easy_threshold:
            filtered[draw.row] = FilteredExample(is_easy=True, mean_reward=mean)
        elif buffer.hard_threshold is not None and mean <= buffer.hard_threshold:
            filtered[draw.row] = FilteredExample(is_easy=False, mean_reward=mean)
        elif buffer.online_difficulty_filtering and group.flat:
            midpoint = sum(group.reward_range) / 2
            filtered[draw.row] = FilteredExample(is_easy=mean > midpoint, mean_reward=mean)
        else:
            filtered.pop(draw.row, None)

    def mark_trained(self, number: int) -> None:
        del self._in_flight[number]

    def discard(self, draw: Draw) -> None:
        """Forgets a draw whose group will not be trained on, so that its environment gets another turn."""
        del self._in_flight[draw.number]
        self._envs[draw.env].taken -= 1

    def snapshot(self) -> list[EnvProgress]:
        """Returns a copy of each environment's progress, with its draws that are in flight."""
        copies = []
        for env, progress in enumerate(self._envs):
            in_flight = [draw for draw in self._in_flight.values() if draw.env == env]
            copies.append(replace(progress, filtered=dict(progress.filtered), in_flight=in_flight))
        return copies

    def restore(self, draw_count: int, snapshot: Sequence[EnvProgress | None]) -> None:
        """Goes on from a snapshot. An environment that has None there starts at its beginning."""
        pairs = list(zip(self._envs, snapshot, strict=True))
        same_weights = all(stored and stored.weight == progress.weight for progress, stored in pairs)
        for env, (progress, stored) in enumerate(pairs):
            if not stored:
                continue
            progress.position = stored.position
            # With other weights the shares start afresh, or one environment would get every draw until it caught up.
            progress.taken = stored.taken if same_weights else len(stored.in_flight)
            progress.filtered = dict(stored.filtered) if self._buffer.filters else {}
            for draw in stored.in_flight:
                self._in_flight[draw.number] = replace(draw, env=env)
        self.draw_count = draw_count
        self._to_repeat = deque(sorted(self._in_flight.values(), key=lambda draw: draw.number))

    def _furthest_behind(self) -> int:
        """Returns the environment that has had the fewest draws for its weight."""
        shares = [(progress.taken + 0.5) / progress.weight for progress in self._envs]
        return shares.index(min(shares))

    def _draw_from(self, env: int) -> Draw:
        """Skips filtered examples, but at most an epoch of them, so that one comes even if all are filtered."""
        progress = self._envs[env]
        skipped = 0
        skipped_reward = 0.0
        row = self._next_row(env)
        while skipped < progress.size and row in progress.filtered:
            example = progress.filtered[row]
            if self._is_revisited(env, example):
                break
            skipped += 1
            skipped_reward += example.mean_reward
            row = self._next_row(env)
        return Draw(self.draw_count, env, row, skipped, skipped_reward)

    def _is_revisited(self, env: int, example: FilteredExample) -> bool:
        chance = self._buffer.easy_fraction if example.is_easy else self._buffer.hard_fraction
        rng = random.Random(f"{self._seed}/{env}/revisit/{self._envs[env].position}")
        return rng.random() < chance

    def _next_row(self, env: int) -> int:
        progress = self._envs[env]
        epoch, index = divmod(progress.position, progress.size)
        progress.position += 1
        if env not in self._orders or self._orders[env].epoch != epoch:
            rng = random.Random(f"{self._seed}/{env}/{epoch}")
            self._orders[env] = EpochOrder(epoch, rng.sample(range(progress.size), progress.size))
        return self._orders[env].rows[index]
