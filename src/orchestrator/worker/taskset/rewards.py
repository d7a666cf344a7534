"""Wraps a v1 task's reward functions. In verifiers, one that fails takes the whole episode's score with it."""

import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from orchestrator.worker.blame import retry_outages
from orchestrator.worker.limits import Limits
from orchestrator.worker.protocol import RewardPart
from orchestrator.worker.reward_parts import as_reward, failed_part
from orchestrator.worker.threads import Caller


class TaskRewardRecorder:
    """Calls a task's reward functions within their time limit, and retries them after an outage.

    verifiers gets the values that they return. A function that fails or returns None is recorded here instead.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._caller = Caller()
        # Each rollout is an asyncio task of its own, and so has its own value of this variable.
        self._parts_without_value: ContextVar[list[RewardPart]] = ContextVar("parts_without_value")

    def begin_rollout(self) -> list[RewardPart]:
        """Returns a list that will collect the current rollout's functions that fail or return None."""
        parts: list[RewardPart] = []
        self._parts_without_value.set(parts)
        return parts

    def wrap(self, function: Callable[..., Any], weight: float) -> Callable[..., Any]:
        @functools.wraps(function)  # verifiers chooses the arguments from the signature
        async def wrapper(**arguments: Any) -> dict[str, float]:
            return await self._call(function, weight, arguments)

        return wrapper

    async def _call(self, function: Callable[..., Any], weight: float, arguments: dict[str, Any]) -> dict[str, float]:
        parts_without_value = self._parts_without_value.get()
        try:
            result = await retry_outages(lambda: self._call_once(function, arguments))
            if not isinstance(result, Mapping):  # a function may return several values, by name
                result = {function.__name__: result}
            values = {name: as_reward(value) for name, value in result.items()}
        except Exception as error:
            parts_without_value.append(failed_part(function.__name__, weight, error))
            return {}
        rewards = {}
        for name, value in values.items():
            if value is None:
                parts_without_value.append(RewardPart(name, weight, None))
            else:
                rewards[name] = value
        return rewards

    async def _call_once(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        async with self._limits.on_call():
            return await self._caller.call(function, arguments)
