"""Records every call of a reward function. verifiers would log a failed one and score it 0, even if it is a penalty."""

import functools
import math
from collections.abc import Awaitable, Callable
from statistics import fmean
from typing import Any

import verifiers as vf

from orchestrator.worker import threads
from orchestrator.worker.blame import describe, retrying
from orchestrator.worker.classic.client import plain
from orchestrator.worker.limits import Limits
from orchestrator.worker.protocol import Part, as_reward

PARTS = "tercet_parts"  # in a rollout's state: a Part for each call
_CALL_ONE, _CALL_GROUP = vf.Rubric._call_individual_reward_func, vf.Rubric._call_group_reward_func


def watch_reward_functions(threaded: bool, limits: Limits) -> None:
    """Wraps the two methods through which every rubric, however nested, calls a reward function.

    A function that fails or returns None adds 0 here. The orchestrator then gives a failed one its worst value.
    """

    def recorded(rubric: Any, func: Any, states: list[Any], for_group: bool) -> Callable[..., Awaitable[Any]]:
        name = getattr(func, "__name__", repr(func))
        weights = [weight for other, weight in zip(rubric.funcs, rubric.weights, strict=True) if other == func]
        weight = fmean(weights or [1])

        async def call(arguments: dict[str, Any]) -> list[Any]:
            async with limits.on_call():
                result = await threads.call(threaded, func, **arguments)
            values = list(result) if for_group else [result]
            if len(values) != len(states):
                raise ValueError(f"it returned {len(values)} rewards for {len(states)} rollouts")
            return values

        @functools.wraps(func)  # verifiers chooses the arguments from the signature
        async def function(**arguments: Any) -> Any:
            reply = "" if for_group else _reply(states[0])
            try:
                parts = [_part(name, weight, value) for value in await retrying(lambda: call(arguments), reply)]
            except Exception as error:
                parts = [_failed_part(name, weight, error, reply)] * len(states)
            for state, part in zip(states, parts, strict=True):
                state.setdefault(PARTS, []).append(part)
            values = [part.value or 0.0 for part in parts]
            return values if for_group else values[0]

        return function

    async def one(rubric: Any, func: Any, state: Any) -> Any:
        return await _CALL_ONE(rubric, recorded(rubric, func, [state], for_group=False), state)

    async def group(rubric: Any, func: Any, states: list[Any]) -> Any:
        return await _CALL_GROUP(rubric, recorded(rubric, func, states, for_group=True), states)

    vf.Rubric._call_individual_reward_func, vf.Rubric._call_group_reward_func = one, group


def signed_range(rubric: Any) -> tuple[float, float]:
    """The lowest and the highest reward, if each function scores from 0 to 1."""
    weights = rubric._get_reward_weights()
    return math.fsum(min(weight, 0) for weight in weights), math.fsum(max(weight, 0) for weight in weights)


def _reply(state: Any) -> str:
    return " ".join(str(each.get("content")) for each in plain(state["completion"]) if each["role"] == "assistant")


def _part(name: str, weight: float, value: Any) -> Part:
    try:
        return Part(name, weight, as_reward(value))
    except (TypeError, ValueError, OverflowError) as error:
        return _failed_part(name, weight, error)


def _failed_part(name: str, weight: float, error: Exception, reply: str = "") -> Part:
    return Part(name, weight, None, describe(f'the reward function "{name}"', error, in_reward=True, reply=reply))
