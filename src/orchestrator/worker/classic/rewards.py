"""Wraps a rubric's reward functions, to record every call of them.

verifiers only logs a function that fails, and scores it 0 even if it is a penalty. Here such a function also adds 0,
but the failure is recorded, and the orchestrator then gives the function its worst value.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from orchestrator.worker.blame import retry_outages
from orchestrator.worker.classic.client import to_openai_messages
from orchestrator.worker.limits import Limits
from orchestrator.worker.protocol import RewardPart
from orchestrator.worker.reward_parts import as_reward, failed_part
from orchestrator.worker.threads import Caller

PARTS = "tercet_parts"  # the key in a rollout's state that holds a RewardPart for each call
SCORING = "tercet_scoring"  # the argument through which verifiers tells a wrapper which rollouts it scores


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

    def wrap_functions(self, rubric: Any) -> None:
        """Wraps those of a rubric's functions that are not wrapped yet."""
        if len(rubric.funcs) != len(rubric.weights):  # verifiers would skip some functions in silence
            raise ValueError(f"a rubric has {len(rubric.funcs)} functions, but {len(rubric.weights)} weights")
        # This is a new list, because the environment may have given the old one to several rubrics.
        rubric.funcs = [self._wrap(function, rubric) for function in rubric.funcs]
        if rubric.funcs and _provide_rollout not in rubric.score_object_providers:
            rubric.add_score_object_provider(_provide_rollout)
            rubric.add_group_score_object_provider(_provide_group)

    def _wrap(self, function: Callable[..., Any], rubric: Any) -> "_RecordedFunction":
        if isinstance(function, _RecordedFunction) and function.recorder is self and function.rubric is rubric:
            return function
        return _RecordedFunction(_unwrap(function), rubric, self)

    async def call(self, function: Any, weight: float, arguments: dict[str, Any], scoring: _Scoring) -> Any:
        """Adds a RewardPart to each rollout's state, and returns what verifiers is to take as the function's result."""
        name = function.__name__ if hasattr(function, "__name__") else repr(function)
        model_text = "" if scoring.is_group else _model_text(scoring.states[0])
        try:
            values = await retry_outages(lambda: self._call_once(function, arguments, scoring), model_text)
            parts = [_part(name, weight, value) for value in values]
        except Exception as error:
            parts = [failed_part(name, weight, error, model_text)] * len(scoring.states)
        for state, part in zip(scoring.states, parts, strict=True):
            state.setdefault(PARTS, []).append(part)
        rewards = [part.value or 0.0 for part in parts]
        return rewards if scoring.is_group else rewards[0]

    async def _call_once(self, function: Any, arguments: dict[str, Any], scoring: _Scoring) -> list[Any]:
        async with self._limits.on_call():
            result = await self._caller.call(function, arguments)
        values = list(result) if scoring.is_group else [result]
        if len(values) != len(scoring.states):
            raise ValueError(f"it returned {len(values)} rewards for {len(scoring.states)} rollouts")
        return values


class _RecordedFunction:
    """Takes a reward function's place in `rubric.funcs`, and hands verifiers' calls of it to the recorder.

    To the environment's own code it is still that function: it has the same attributes, is equal to it, calls it
    directly, and turns back into it when it is copied or pickled.
    """

    def __init__(self, function: Callable[..., Any], rubric: Any, recorder: RewardRecorder) -> None:
        self.original = function
        self.rubric = rubric
        self.recorder = recorder

    def __call__(self, /, *args: Any, **arguments: Any) -> Any:
        scoring = arguments.pop(SCORING, None)
        if scoring is None:
            return self.original(*args, **arguments)
        return self.recorder.call(self.original, self._weight(), arguments, scoring)

    def _weight(self) -> float:
        """Returns the function's weight, which may change during a run. If it is listed twice, this is the mean."""
        listed = zip(self.rubric.funcs, self.rubric.weights, strict=False)
        weights = [weight for function, weight in listed if function == self.original]
        return fmean(weights) if weights else 1.0

    @cached_property
    def __signature__(self) -> inspect.Signature:
        """Returns the function's signature with SCORING added, since verifiers passes only the arguments in it."""
        signature = inspect.signature(self.original)
        parameters = list(signature.parameters.values())
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return signature
        scoring = inspect.Parameter(SCORING, inspect.Parameter.KEYWORD_ONLY, default=None)
        return signature.replace(parameters=[*parameters, scoring])

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __eq__(self, other: object) -> bool:
        return self.original == _unwrap(other)

    def __hash__(self) -> int:
        return hash(self.original)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unwrap, (self.original,)


def _unwrap(function: Any) -> Any:
    return function.original if isinstance(function, _RecordedFunction) else function


def _provide_rollout(state: Any) -> dict[str, _Scoring]:
    return {SCORING: _Scoring([state], is_group=False)}


def _provide_group(states: list[Any]) -> dict[str, _Scoring]:
    return {SCORING: _Scoring(states, is_group=True)}


def _model_text(state: Any) -> str:
    """Returns all that the model has written in a rollout."""
    messages = to_openai_messages(state["completion"])
    return " ".join(str(message.get("content")) for message in messages if message["role"] == "assistant")


def _part(name: str, weight: float, value: Any) -> RewardPart:
    try:
        return RewardPart(name, weight, as_reward(value))
    except (TypeError, ValueError, OverflowError) as error:
        return failed_part(name, weight, error)
