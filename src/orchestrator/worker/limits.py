"""Each rollout has its own time limits, so that a rollout which hangs fails alone."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from orchestrator.worker.protocol import CallModel, Json, Reply


class NoFirstTurn(ConnectionError):
    """The rollout ran out of time while it waited for its first turn. As a ConnectionError, it counts as an outage."""


@dataclass(frozen=True)
class Limits:
    """Holds an environment's two time limits, in seconds, and enforces them."""

    timeout: float = 600  # for one call of a reward function, or for the environment's work between two turns
    time_limit: float = 7200  # for all of a rollout's turns

    @asynccontextmanager
    async def on_call(self) -> AsyncIterator[None]:
        """Limits one call of a reward function."""
        seconds = min(self.timeout, self.time_limit)
        try:
            async with asyncio.timeout(seconds) as deadline:
                yield
        except TimeoutError as error:
            if not deadline.expired():
                raise
            raise TimeoutError(f"it took more than {seconds:g} s. If that is normal, raise its timeout") from error

    @asynccontextmanager
    async def on_rollout(self, call_model: CallModel) -> AsyncIterator[CallModel]:
        """Limits one rollout, which must call the model through the function that this yields."""
        rollout_deadline = asyncio.timeout(self.time_limit)
        clock = _EnvironmentClock(call_model, self.timeout)
        try:
            async with rollout_deadline, clock.deadline:
                yield clock.call_model
        except TimeoutError as error:
            if rollout_deadline.expired():
                text = f"it took more than {self.time_limit:g} s. If that is normal, raise time_limit"
                if clock.waits_for_first_turn:
                    raise NoFirstTurn(text) from error
                raise TimeoutError(text) from error
            if clock.deadline.expired():
                text = f"it was silent for {self.timeout:g} s. If that is normal, raise its timeout"
                raise TimeoutError(text) from error
            raise
        finally:
            clock.is_stopped = True


class _EnvironmentClock:
    """Times the environment's own work. It stands still while the model samples, and starts anew after each turn."""

    def __init__(self, call_model: CallModel, seconds: float) -> None:
        self.deadline = asyncio.timeout(seconds)
        self.is_stopped = False  # after the rollout, when a reward function may still call the model
        self._call_model = call_model
        self._seconds = seconds
        self._turns = 0
        self._unanswered_calls = 0

    @property
    def waits_for_first_turn(self) -> bool:
        return self._unanswered_calls > 0 and self._turns == 0

    async def call_model(self, messages: list[Json], tools: list[Json]) -> Reply:
        if self.is_stopped:
            return await self._call_model(messages, tools)
        self._unanswered_calls += 1
        self.deadline.reschedule(None)
        reply = await self._call_model(messages, tools)
        self._unanswered_calls -= 1
        self._turns += 1
        if not self._unanswered_calls:
            self.deadline.reschedule(asyncio.get_running_loop().time() + self._seconds)
        return reply
