"""Which versions are live, and which of them a replica should hold. One is deleted only when nothing uses it."""

import asyncio
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from rl_core.messages import Weights

BASE = Weights("", 0)


class Versions:
    def __init__(self, weights_dir: Path, whole: bool = False) -> None:
        """A replica holds any number of adapters, but only one version of `whole` weights."""
        self.folder, self.whole = weights_dir, whole
        self._live: list[Weights] = []  # oldest first
        self._pinned: list[Weights] = []  # in the order in which they are served
        self._users: Counter[Weights] = Counter()
        self._news = asyncio.Event()

    @property
    def newest(self) -> Weights:
        return self._live[-1]

    def add(self, weights: Weights) -> None:
        self._live = sorted([*self._live, weights], key=lambda each: each.version)
        self.announce()

    def wanted(self) -> list[Weights]:
        return (self._pinned[:1] or self._live[-1:]) if self.whole else list(self._live)

    def serving(self, asked: Weights, held: Collection[Weights]) -> Weights | None:
        """What a replica that holds these would sample from. Whole weights that are newer will do, unless pinned."""
        if asked in held or asked == BASE:
            return asked
        newer = [each for each in held if each.version > asked.version]
        return newer[0] if newer and self.whole and asked not in self._pinned else None

    @contextmanager
    def use(self, weights: Weights) -> Iterator[Weights]:
        self._users[weights] += 1
        try:
            yield weights
        finally:
            self._users[weights] -= 1

    @contextmanager
    def pin(self, weights: Weights) -> Iterator[None]:
        """For an eval or the proof, which need just this version. With whole weights, newer ones wait for it."""
        self._pinned.append(weights)
        self.announce()
        try:
            with self.use(weights):
                yield
        finally:
            self._pinned.remove(weights)
            self.announce()

    async def drop_unused(self) -> None:
        unused = [old for old in self._live[:-1] if not self._users[old]]
        for weights in unused:
            self._live.remove(weights)
            del self._users[weights]
            self.announce()
        for weights in unused:
            await asyncio.to_thread(shutil.rmtree, self.folder / weights.name)

    def announce(self) -> None:
        """Wakes all who wait for news of a version or a replica."""
        self._news.set()
        self._news = asyncio.Event()

    async def news(self) -> None:
        await self._news.wait()
