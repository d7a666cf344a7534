"""Records the reward functions of a v1 task. In verifiers, one that fails takes the whole episode's score with it."""

import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from verifiers.v1.task import Task

from orchestrator.worker import threads
from orchestrator.worker.blame import describe, retrying
from orchestrator.worker.limits import Limits
from orchestrator.worker.protocol import Part, as_reward

valueless: ContextVar[list[Part]] = ContextVar("valueless")  # this rollout's functions that failed or returned None
_HOOKS = Task.hooks


def watch_task_rewards(limits: Limits) -> None:
    """Wraps the method through which a task lists its reward functions and its metrics."""

    def recorded(function: Callable[..., Any], weight: float) -> Callable[..., Any]:
        name = function.__name__

        async def call(arguments: dict[str, Any]) -> Any:
            async with limits.on_call():
                return await threads.call(False, function, **arguments)

        @functools.wraps(function)  # verifiers chooses the arguments from the signature
        async def wrapper(**arguments: Any) -> dict[str, float]:
            try:
                result = await retrying(lambda: call(arguments))
                named = result if isinstance(result, Mapping) else {name: result}
                values = {key: as_reward(value) for key, value in named.items()}
            except Exception as error:
                failure = describe(f'the reward function "{name}"', error, in_reward=True)
                valueless.get().append(Part(name, weight, None, failure))
                return {}
            valueless.get().extend(Part(key, weight, None) for key, value in values.items() if value is None)
            return {key: value for key, value in values.items() if value is not None}

        return wrapper

    def hooks(task: Any, kind: str) -> list[Callable[..., Any]]:
        functions = _HOOKS(task, kind)
        if kind == "reward":
            return [recorded(function, getattr(function, "_vf_weight", 1.0)) for function in functions]
        return [recorded(function, 0.0) for function in functions] if kind == "metric" else functions

    Task.hooks = hooks
