"""This module tracks which versions of the policy are live. A version is given up only when nothing uses it.

It is bookkeeping alone. The router changes it, and then has the replicas load or unload what changed.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.generation.serving import BASE, WeightServing
from rl_core.messages import Weights


class Versions:
    """Knows the live versions, how many users each has, and which of them a replica should hold."""

    def __init__(self, weights_dir: Path, serving: WeightServing) -> None:
        self.serving = serving
        self._weights_dir = weights_dir
        self._live: list[Weights] = []  # oldest first
        self._pinned: list[Weights] = []  # in the order in which they are served
        self._users: Counter[Weights] = Counter()

    @property
    def newest(self) -> Weights:
        return self._live[-1]

    def path(self, weights: Weights) -> Path:
        return self._weights_dir / weights.name

    def add(self, weights: Weights) -> None:
        self._live.append(weights)
        self._live.sort(key=lambda each: each.version)

    def remove_unused(self) -> list[Weights]:
        """Forgets the versions that have no user, other than the newest, and returns them."""
        unused = [weights for weights in self._live[:-1] if not self._users[weights]]
        for weights in unused:
            self._live.remove(weights)
            del self._users[weights]
        return unused

    @contextmanager
    def use(self, weights: Weights) -> Iterator[None]:
        """Keeps a version live, and so its folder on disk, while the block lasts."""
        self._users[weights] += 1
        try:
            yield
        finally:
            self._users[weights] -= 1

    def pin(self, weights: Weights) -> None:
        """Marks a version for which no other may be substituted."""
        self._pinned.append(weights)

    def unpin(self, weights: Weights) -> None:
        self._pinned.remove(weights)

    def to_load(self) -> list[Weights]:
        """Returns the versions that every replica should hold now, oldest first."""
        return self.serving.versions_to_load(self._live, self._pinned)

    def resolve(self, asked: Weights, loaded: Collection[Weights]) -> Weights | None:
        """Returns the version with which a replica that holds `loaded` can answer a request, if there is one."""
        if asked in loaded or asked == BASE:
            return asked
        if asked in self._pinned:
            return None
        return self.serving.substitute(asked, loaded)
