"""The adapter versions that inference holds. One is unloaded and deleted only when nothing uses it.

A server that was restarted gets them back, and what it was asked is asked again.
"""

import asyncio
import logging
import shutil
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from rl_core.client import InferenceClient, InferenceError, ServerLost
from rl_core.messages import Weights

Result = TypeVar("Result")
# A dying vLLM may look healthy for a moment. A server that stays healthy and fails each time is at fault for good.
TRIES, PAUSE_SECONDS = 12, 0.5

logger = logging.getLogger(__name__)


class Versions:
    def __init__(self, client: InferenceClient, weights_dir: Path) -> None:
        self._client, self._dir = client, weights_dir
        self._loaded: list[Weights] = []  # oldest first
        self._users: Counter[Weights] = Counter()
        self._restoring, self._restorations = asyncio.Lock(), 0

    @property
    def newest(self) -> Weights:
        return self._loaded[-1]

    async def load(self, weights: Weights) -> None:
        try:
            await self._client.load_adapter(weights.name, self._dir / weights.name)
        except ServerLost:
            await self.persist(lambda: self._load_missing([weights]))
        self._loaded = sorted([*self._loaded, weights], key=lambda each: each.version)

    async def persist(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """Makes a call to the server, and again after the server's restart. The launcher bounds that wait."""
        for _ in range(TRIES - 1):
            seen = self._restorations
            try:
                return await call()
            except ServerLost as error:
                async with self._restoring:
                    if seen == self._restorations:  # else another call has seen to it
                        logger.warning("%s", error)
                        await self._restore()
        return await call()

    @contextmanager
    def use_newest(self) -> Iterator[Weights]:
        weights = self.newest
        self._users[weights] += 1
        try:
            yield weights
        finally:
            self._users[weights] -= 1

    async def drop_unused(self) -> None:
        if self._restoring.locked():  # it may be about to load one of them
            return
        for weights in [old for old in self._loaded[:-1] if not self._users[old]]:
            self._loaded.remove(weights)
            del self._users[weights]
            with suppress(ServerLost):
                await self._client.unload_adapter(weights.name)
            await asyncio.to_thread(shutil.rmtree, self._dir / weights.name)

    async def unload_all(self) -> None:
        """Leaves an attached server as we found it, if it still answers."""
        with suppress(InferenceError, TimeoutError):
            async with asyncio.timeout(3):
                for weights in self._loaded:
                    await self._client.unload_adapter(weights.name)

    async def _restore(self) -> None:
        await asyncio.sleep(PAUSE_SECONDS)
        await self._client.wait_until_healthy()
        with suppress(InferenceError):  # the calls that are made again will show it
            await self._load_missing(list(self._loaded))
        self._restorations += 1

    async def _load_missing(self, wanted: list[Weights]) -> None:
        held = {model["id"] for model in await self._client.models()}
        for weights in wanted:
            if weights.name not in held:
                await self._client.load_adapter(weights.name, self._dir / weights.name)
