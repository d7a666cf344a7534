"""Makes failed reward functions visible. verifiers logs them and scores 0, which training would believe."""

import functools
import math
from collections.abc import Callable
from typing import Any

import verifiers as vf

from orchestrator.worker import threads

FAILURE = "tercet_reward_failure"  # in a rollout's state: the function's name, and what it raised
BROKEN_METRICS = "tercet_broken_metrics"  # likewise: names of failed functions that carry no weight
_CALL_ONE, _CALL_GROUP = vf.Rubric._call_individual_reward_func, vf.Rubric._call_group_reward_func


def watch_reward_functions(threaded: bool) -> None:
    """Wraps the two methods through which every rubric, however nested, calls a reward function."""

    async def one(rubric: Any, func: Any, state: Any) -> Any:
        return await _CALL_ONE(rubric, _watched(rubric, func, [state], _number, threaded), state)

    async def group(rubric: Any, func: Any, states: list[Any]) -> Any:
        def numbers(values: Any) -> list[float]:
            if len(values) != len(states):
                raise ValueError(f"it returned {len(values)} rewards for {len(states)} rollouts")
            return [_number(value) for value in values]

        return await _CALL_GROUP(rubric, _watched(rubric, func, states, numbers, threaded), states)

    vf.Rubric._call_individual_reward_func, vf.Rubric._call_group_reward_func = one, group


def _watched(rubric: Any, func: Any, states: list[Any], check: Callable[[Any], Any], threaded: bool) -> Any:
    @functools.wraps(func)  # verifiers chooses the arguments from the signature
    async def watched(**arguments: Any) -> Any:
        try:
            return check(await threads.call(threaded, func, **arguments))
        except Exception as error:
            name = getattr(func, "__name__", repr(func))
            weights = [weight for other, weight in zip(rubric.funcs, rubric.weights, strict=True) if other == func]
            for state in states:
                if weights and not any(weights):
                    state.setdefault(BROKEN_METRICS, {})[name] = error
                else:
                    state.setdefault(FAILURE, (name, error))
            raise

    return watched


def _number(value: Any) -> float:
    if value is None or not math.isfinite(number := float(value)):
        raise ValueError(f"it returned {value}, not a finite number")
    return number
