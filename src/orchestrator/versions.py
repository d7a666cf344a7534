"""The adapter versions that inference holds. One is unloaded and deleted only when nothing uses it."""

import asyncio
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rl_core.client import InferenceClient, InferenceError
from rl_core.messages import Weights


class Versions:
    def __init__(self, client: InferenceClient, weights_dir: Path) -> None:
        self._client, self._dir = client, weights_dir
        self._loaded: list[Weights] = []
        self._users: Counter[Weights] = Counter()

    @property
    def newest(self) -> Weights:
        return self._loaded[-1]

    async def load(self, weights: Weights) -> None:
        await self._client.load_adapter(weights.name, self._dir / weights.name)
        self._loaded.append(weights)

    @contextmanager
    def use_newest(self) -> Iterator[Weights]:
        weights = self.newest
        self._users[weights] += 1
        try:
            yield weights
        finally:
            self._users[weights] -= 1

    async def drop_unused(self) -> None:
        for weights in [old for old in self._loaded[:-1] if not self._users[old]]:
            self._loaded.remove(weights)
            del self._users[weights]
            await self._client.unload_adapter(weights.name)
            await asyncio.to_thread(shutil.rmtree, self._dir / weights.name)

    async def unload_all(self) -> None:
        """Leaves an attached server as we found it, if it still answers."""
        with suppress(InferenceError, TimeoutError):
            async with asyncio.timeout(3):
                for weights in self._loaded:
                    await self._client.unload_adapter(weights.name)
