"""Wraps a rubric's reward functions, to record every call of them.

verifiers only logs a function that fails, and scores it 0 even if it is a penalty. Here such a function also adds 0,
but the failure is recorded, and the orchestrator then gives the function its worst value.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from orchestrator.worker.blame import retry_outages
from orchestrator.worker.classic.client import to_openai_messages
from orchestrator.worker.limits import Limits
from orchestrator.worker.protocol import RewardPart
from orchestrator.worker.reward_parts import as_reward, failed_part
from orchestrator.worker.threads import Caller

PARTS = "tercet_parts"  # the key in a rollout's state that holds a RewardPart for each call
# verifiers gives each turn without a reward that of its whole rollout. This key holds those that the environment set.
TURN_REWARDS = "tercet_turn_rewards"


@dataclass
class _Scoring:
    """Names the rollouts that one call of a reward function scores."""

    states: list[Any]
    is_group: bool  # whether the function returns a list, with a reward for each rollout


class RewardRecorder:
    """Calls reward functions within their time limit, retries them after an outage, and records what they return."""

    def __init__(self, caller: Caller, limits: Limits) -> None:
        self._caller = caller
        self._limits = limits

    def wrap(self, rubric: Any, function: Any, states: list[Any], is_group: bool) -> Callable[..., Any]:
        """Returns what verifiers is to call in place of the function, to score these rollouts."""
        weight = _weight_of(function, rubric)

        @functools.wraps(function)  # verifiers chooses the arguments from the signature
        async def recorded(**arguments: Any) -> Any:
            return await self._call(function, weight, arguments, _Scoring(states, is_group))

        return recorded

    async def _call(self, function: Any, weight: float, arguments: dict[str, Any], scoring: _Scoring) -> Any:
        """Adds a RewardPart to each rollout's state, and returns what verifiers is to take as the function's result."""
        name = function.__name__ if hasattr(function, "__name__") else repr(function)
        model_text = "" if scoring.is_group else _model_text(scoring.states[0])
        turn_rewards_before = [turn_rewards(state) for state in scoring.states]
        try:
            values = await retry_outages(lambda: self._call_once(function, arguments, scoring), model_text)
            parts = [_part(name, weight, value) for value in values]
        except Exception as error:
            parts = [failed_part(name, weight, error, model_text)] * len(scoring.states)
        for state, part, before in zip(scoring.states, parts, turn_rewards_before, strict=True):
            state.setdefault(PARTS, []).append(part)
            _note_changed_turn_rewards(state, before)
        rewards = [part.value or 0.0 for part in parts]
        return rewards if scoring.is_group else rewards[0]

    async def _call_once(self, function: Any, arguments: dict[str, Any], scoring: _Scoring) -> list[Any]:
        async with self._limits.on_call():
            result = await self._caller.call(function, arguments)
        values = list(result) if scoring.is_group else [result]
        if len(values) != len(scoring.states):
            raise ValueError(f"it returned {len(values)} rewards for {len(scoring.states)} rollouts")
        return values


def turn_rewards(state: Any) -> list[Any]:
    return [step.get("reward") for step in state.get("trajectory") or []]


def _note_changed_turn_rewards(state: Any, before: list[Any]) -> None:
    """A reward function may give single turns their rewards too."""
    noted = state.get(TURN_REWARDS) or []
    for turn, (_, old, new) in enumerate(zip(noted, before, turn_rewards(state), strict=False)):
        if new is not old:
            noted[turn] = new


def _weight_of(function: Any, rubric: Any) -> float:
    """Returns the function's present weight. It is the mean if the rubric lists it twice, and 1 if not at all."""
    weights = [weight for listed, weight in zip(rubric.funcs, rubric.weights, strict=True) if listed == function]
    return fmean(weights) if weights else 1.0


def _model_text(state: Any) -> str:
    """Returns all that the model has written in a rollout."""
    messages = to_openai_messages(state["completion"])
    return " ".join(str(message.get("content")) for message in messages if message["role"] == "assistant")


def _part(name: str, weight: float, value: Any) -> RewardPart:
    try:
        return RewardPart(name, weight, as_reward(value))
    except (TypeError, ValueError, OverflowError) as error:
        return failed_part(name, weight, error)
