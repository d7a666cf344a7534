"""Runs a classic verifiers environment. Unlike in its own `run_group`, a rollout that fails spoils no other."""

import asyncio
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import verifiers as vf
from verifiers.envs import tool_env

from orchestrator.worker import blame, threads
from orchestrator.worker.classic.client import TokenClient, plain
from orchestrator.worker.classic.rewards import PARTS, signed_range, watch_reward_functions
from orchestrator.worker.limits import Limits, NoFirstTurn
from orchestrator.worker.protocol import Ask, Failure, Outcome, Part, Scored, Split

READ_AT_ONCE = 1000  # examples

_service_failures: ContextVar[list[Failure]] = ContextVar("service_failures")  # that this rollout's tools have met


class Classic:
    serving = nullcontext

    def __init__(self, environment: Any, model: str, threaded: bool = True, limits: Limits | None = None) -> None:
        self._environment, self._model, self._threaded = environment, model, threaded
        self._limits = limits or Limits()
        members = environment.envs if isinstance(environment, vf.EnvGroup) else [environment]
        self.stated_range = getattr(environment, "reward_range", None)
        lows, highs = zip(*(signed_range(member.rubric) for member in members), strict=True)
        self.weights_range = min(lows), max(highs)
        self.eval_note = getattr(environment, "_eval_note", "")
        self._parsers = [{member.parser, *_parsers(member.rubric)} for member in members]
        self.parses_thinking = any(_parses_thinking(parser) for own in self._parsers for parser in own)
        self._tool_errors: dict[tuple[str, type], str] = {}  # the first of each kind
        watch_reward_functions(threaded, self._limits)
        tool_env.maybe_await = self._call_tool  # how ToolEnv calls a tool

    def examples(self, split: Split) -> Any:
        return self._environment.build_dataset() if split == "train" else self._environment.build_eval_dataset()

    def texts(self, examples: Any) -> Iterator[tuple[str, str]]:
        """Yields for each example what makes it the same as another, and all that it holds."""
        for batch in examples.iter(READ_AT_ONCE):
            for cells in zip(*batch.values(), strict=True):
                row = dict(zip(batch, cells, strict=True))
                identity = json.dumps([row.pop(key, None) for key in ("prompt", "answer", "info")], default=str)
                yield identity, identity + json.dumps(row, default=str)

    def example_id(self, example: Any, row: int) -> int:
        given = example.get("example_id")
        return given if isinstance(given, int) else row

    def answer(self, example: Any) -> Any:
        return example.get("answer")

    async def run_group(self, example: Any, asks: Sequence[Ask], warn: Callable[[str], None]) -> list[Outcome]:
        rubric = self._environment.rubric
        played = await asyncio.gather(*(self._play(example, ask) for ask in asks))
        for text in self._tool_errors.values():
            warn(text)
        if finished := [state for state, failure in played if not failure]:
            unscored = await self._score(finished)
            played = [(state, failure or unscored.get(id(state))) for state, failure in played]
        for state, _ in played:
            try:
                if state is not None:
                    await rubric.cleanup(state)
            except Exception as error:
                warn(blame.describe("the rubric's cleanup", error).error)
        return [failure or self._outcome(state, warn) for state, failure in played]

    async def _score(self, states: list[Any]) -> dict[int, Failure]:
        """Returns the failures of a rubric's own code, by the state's id. It finds their rollouts one at a time."""

        async def score() -> None:
            for state in states:
                state[PARTS] = []
            await self._environment.rubric.score_group(states)

        try:
            await blame.retrying(score)
        except Exception as error:
            failure = blame.describe("scoring", error, in_reward=True)
            if len(states) == 1 or failure.blame != "model" or self._environment.rubric.has_group_rewards:
                return {id(state): failure for state in states}
            return {key: each for state in states for key, each in (await self._score([state])).items()}
        return {}

    async def _call_tool(self, tool: Callable[..., Any], /, **arguments: Any) -> Any:
        name = getattr(tool, "__name__", "")
        model_chose_the_host = any("://" in value for value in arguments.values() if isinstance(value, str))

        async def call() -> Any:
            return await threads.call(self._threaded, tool, **arguments)

        try:
            return await (call() if model_chose_the_host else blame.retrying(call))
        except Exception as error:
            failure = blame.describe(f'the tool "{name}"', error)
            if failure.blame != "model" and not model_chose_the_host:
                _service_failures.get().append(failure)
            else:
                text = f"{failure.error}. The model gets such errors as the result."
                self._tool_errors.setdefault((name, type(error)), text)
            raise

    async def _play(self, example: Any, ask: Ask) -> tuple[Any, Failure | None]:
        """An environment that meets an outage outside a tool has lost its place, so the rollout starts over."""
        for pause in blame.RETRY_PAUSES:
            state, failure, may_repeat = await self._play_once(example, ask)
            if not (failure and failure.blame == "outage" and may_repeat):
                return state, failure
            if state is not None:
                await self._environment.rubric.cleanup(state)
            await asyncio.sleep(pause)
        state, failure, _ = await self._play_once(example, ask)
        return state, failure

    async def _play_once(self, example: Any, ask: Ask) -> tuple[Any, Failure | None, bool]:
        """Returns the state, any failure, and whether that has not been retried yet."""
        met: list[Failure] = []
        _service_failures.set(met)
        state, problem = None, None
        try:
            async with self._limits.on_rollout(ask) as timed_ask:
                client = TokenClient(timed_ask)
                state = await self._environment.rollout(example, client, self._model, {})
                problem = state.get("error")
        except Exception as error:
            problem = error
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            problem = error  # it awaited a task that it had cancelled
        if met:
            return state, met[0], False
        # Running out of room after some turns is a truncated rollout, not a failed one.
        if client.refusal and not (client.refusal.too_long and client.turns):
            return state, Failure(client.refusal.error, blame=client.refusal.blame), False
        if isinstance(problem, BaseException):
            return state, blame.describe("the environment", problem), not isinstance(problem, NoFirstTurn)
        assert state is not None
        if problem or state.get("timed_out"):
            return state, Failure(str(problem or "the environment's own time limit ended the rollout")), False
        if not state["trajectory"]:
            return state, Failure("the rollout ended before the model's first turn"), False
        return state, None, False

    def _outcome(self, state: Any, warn: Callable[[str], None]) -> Outcome:
        if state["reward"] is None or not math.isfinite(state["reward"]):
            return Failure(f"the rubric gave the reward {state['reward']}", in_reward=True)
        parts: list[Part] = state[PARTS]
        for part in parts:
            if part.failure and not part.weight:
                warn(f"{part.failure.error.partition(': ')[0]}. It has no weight, so the reward stands.")
        valueless = {part.name for part in parts} - {part.name for part in parts if part.value is not None}
        metrics = {name: value for name, value in (state["metrics"] or {}).items() if name not in valueless}
        return Scored(
            reward=float(state["reward"]),
            parts=[part for part in parts if part.weight],
            metrics={name: float(value) for name, value in metrics.items()},
            truncated=bool(state.get("is_truncated")),
            prompt=plain(state["prompt"]),
            completion=plain(state["completion"]),
            calls=[int(step["response"].id) for step in state["trajectory"]],
            parsed=any(all(_finds_answer(parser, state["completion"]) for parser in own) for own in self._parsers),
        )


def _parsers(rubric: Any) -> list[Any]:
    inner = rubric.rubrics if isinstance(rubric, vf.RubricGroup) else []
    return [parser for each in inner for parser in _parsers(each)] or [rubric.parser]


def _parses_thinking(parser: Any) -> bool:
    return isinstance(parser, vf.ThinkParser) or (isinstance(parser, vf.XMLParser) and "think" in parser.get_fields())


def _finds_answer(parser: Any, completion: Any) -> bool:
    try:
        return parser.parse_answer(completion) not in (None, "")
    except Exception:  # this only informs the diagnosis
        return False
