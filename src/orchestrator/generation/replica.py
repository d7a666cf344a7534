"""One inference server, kept up with the versions. After a restart it gets them back."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from orchestrator.generation.versions import BASE, Versions
from rl_core.config import Sampling
from rl_core.events import Reporter
from rl_core.messages import Weights
from rl_core.network.client import InferenceClient, InferenceError, ServerLost

# A dying vLLM may look healthy for a moment. A server that stays healthy and fails each time is at fault for good.
TRIES, PAUSE_SECONDS = 12, 0.5
LOOK_SECONDS, SILENT_SECONDS, STUCK_SECONDS = 2, 30, 120

logger = logging.getLogger(__name__)


class Abandoned(ServerLost):
    """We gave up on the server, so the request is not to blame."""


class Replica:
    def __init__(
        self,
        client: InferenceClient,
        versions: Versions,
        reporter: Reporter,
        on_loss: Callable[["Replica", InferenceError], None],
    ) -> None:
        self.client, self._versions, self._on_loss = client, versions, on_loss
        self._reporter = reporter
        self.up, self.base_name = False, ""
        self.held: set[Weights] = set()
        self._given: set[Weights] = set()  # adapters that it may have
        self.requests = self.sampling = 0  # that are assigned to it, and that it has been sent
        self._calls: set[asyncio.Timeout] = set()
        self._was_stuck = False

    async def follow(self, has_stand_in: Callable[[], bool]) -> None:
        """Runs until cancelled, or raises when the only server keeps refusing its weights."""
        failures = 0
        while True:
            try:
                if not self.up:
                    await self._join()
                elif self.held != set(self._versions.wanted()):
                    await self._catch_up()
                else:
                    failures = 0
                    await self._versions.news()
            except InferenceError as error:
                self.lose(error)
                if (failures := failures + 1) >= TRIES and not has_stand_in():
                    raise
                await asyncio.sleep(PAUSE_SECONDS * min(max(failures - TRIES, 1), 60))

    async def watch(self, has_stand_in: Callable[[], bool]) -> None:
        """A frozen server, or one on a lost machine, never fails a request. Without a stand-in it is waited for."""
        tokens, answered, moved = 0, time.monotonic(), time.monotonic()
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            now, before, watched = time.monotonic(), tokens, bool(self._calls) and has_stand_in()
            if watched:
                with suppress(InferenceError, TimeoutError):
                    async with asyncio.timeout(SILENT_SECONDS / 3):
                        tokens, answered = (await self.client.activity())[0], now
            answered = answered if watched else now
            reloading = self._versions.whole and not self.held
            moved = moved if watched and self.sampling and not reloading and tokens == before else now
            if (now - answered > SILENT_SECONDS or now - moved > STUCK_SECONDS) and has_stand_in():
                self.abandon("it has stopped sampling")
                self._reporter.write("suspect", "it has stopped sampling", address=self.client.address)

    def lose(self, error: InferenceError) -> None:
        logger.warning("%s: %s", self.client.address, error)
        if error.http_status == 500:
            self._reporter.write("server_error", error.message, address=self.client.address)
        if self.up:
            self.up = False
            self._versions.announce()
            self._on_loss(self, error)

    def abandon(self, why: str) -> None:
        self.lose(Abandoned(why))
        self._was_stuck = True
        while self._calls:
            self._calls.pop().reschedule(0)

    @asynccontextmanager
    async def call(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as call:
                self._calls.add(call)
                try:
                    yield
                finally:
                    self._calls.discard(call)
        except TimeoutError:
            raise Abandoned(f"no answer from the inference server at {self.client.address}") from None

    async def unload_adapters(self) -> None:
        """Leaves an attached server as we found it, if it still answers."""
        with suppress(InferenceError, TimeoutError):
            async with asyncio.timeout(3):
                for weights in () if self._versions.whole else self.held:
                    await self.client.unload_adapter(weights.name)

    async def _join(self) -> None:
        await self.client.wait_until_healthy()
        async with self.call():
            self.base_name, *names = [model["id"] for model in await self.client.models()]
            if self._was_stuck and not self._versions.whole:  # /health stays green while vLLM's engine hangs
                await self.client.sample(BASE, [1], Sampling(max_tokens=1), 0, served_as=self.base_name)
            self._given = {each for each in self._given if each.name in names}
            self.held = set(self._given)
            while self.held != set(self._versions.wanted()):
                await self._catch_up()
        self.up, self._was_stuck = True, False
        self._versions.announce()

    async def _catch_up(self) -> None:
        """By one version, the newest first."""
        versions = self._versions
        missing = [each for each in versions.wanted() if each not in self.held]
        async with self.call():
            if not missing:
                self.held.remove(weights := next(iter(self.held - set(versions.wanted()))))
                await self.client.unload_adapter(weights.name)
                self._given.discard(weights)
                return
            with versions.use(weights := missing[-1]):
                if versions.whole:
                    self.held = set()
                    await self.client.replace_weights(versions.folder / weights.name)
                else:
                    self._given.add(weights)
                    await self.client.load_adapter(weights.name, versions.folder / weights.name)
        self.held.add(weights)
        versions.announce()
