"""The time limits of one rollout, so that a rollout which hangs fails alone."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from orchestrator.worker.protocol import Ask, Json, Reply


class NoFirstTurn(ConnectionError):
    """The inference server timed out, which makes this an outage."""


@dataclass(frozen=True)
class Limits:
    timeout: float = 600  # for one call of a reward function, or for the environment's work between two turns
    time_limit: float = 7200  # for all of a rollout's turns

    @asynccontextmanager
    async def on_call(self) -> AsyncIterator[None]:
        seconds = min(self.timeout, self.time_limit)
        try:
            async with asyncio.timeout(seconds) as clock:
                yield
        except TimeoutError as error:
            if not clock.expired():
                raise
            raise TimeoutError(f"it took more than {seconds:g} s. If that is normal, raise its timeout") from error

    @asynccontextmanager
    async def on_rollout(self, ask: Ask) -> AsyncIterator[Ask]:
        """Yields an `ask` that stops the environment's clock while the model samples."""
        now, turns, waiting = asyncio.get_running_loop().time, 0, 0
        is_over = False

        async def timed_ask(messages: list[Json], tools: list[Json]) -> Reply:
            nonlocal turns, waiting
            if is_over:  # a reward function may call the model too
                return await ask(messages, tools)
            waiting += 1
            silence.reschedule(None)
            answer = await ask(messages, tools)
            turns, waiting = turns + 1, waiting - 1
            if not waiting:
                silence.reschedule(now() + self.timeout)
            return answer

        try:
            async with asyncio.timeout(self.time_limit) as whole, asyncio.timeout(self.timeout) as silence:
                yield timed_ask
        except TimeoutError as error:
            if whole.expired():
                kind = NoFirstTurn if waiting and not turns else TimeoutError
                raise kind(f"it took more than {self.time_limit:g} s. If that is normal, raise time_limit") from error
            if silence.expired():
                text = f"it was silent for {self.timeout:g} s. If that is normal, raise its timeout"
                raise TimeoutError(text) from error
            raise
        finally:
            is_over = True
