"""Runs a classic verifiers environment. Unlike its `run_group`, we score no failed rollout, and one spoils no other."""

import asyncio
import json
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import verifiers as vf
from verifiers.envs import tool_env

from orchestrator.worker import threads
from orchestrator.worker.client import TokenClient, plain
from orchestrator.worker.protocol import Ask, Failed, Scored, Split
from orchestrator.worker.rewards import BROKEN_METRICS, FAILURE, watch_reward_functions


class Classic:
    serving = nullcontext

    def __init__(self, environment: Any, model: str, threaded: bool = True) -> None:
        self._environment, self._model, self._threaded = environment, model, threaded
        self.reward_range = getattr(environment, "reward_range", None)
        self.eval_note = getattr(environment, "_eval_note", "")
        members = environment.envs if isinstance(environment, vf.EnvGroup) else [environment]
        self._parsers = [{member.parser, *_parsers(member.rubric)} for member in members]
        self._tool_errors: dict[tuple[str, type], str] = {}  # the first of each kind
        watch_reward_functions(threaded)
        tool_env.maybe_await = self._call_tool  # how ToolEnv calls a tool

    def examples(self, split: Split) -> Any:
        return self._environment.build_dataset() if split == "train" else self._environment.build_eval_dataset()

    def identity(self, example: Any) -> str:
        return json.dumps([example.get(key) for key in ("prompt", "answer", "info")], default=str)

    def example_id(self, example: Any, row: int) -> int:
        given = example.get("example_id")
        return given if isinstance(given, int) else row

    def answer(self, example: Any) -> Any:
        return example.get("answer")

    async def run_group(self, example: Any, asks: Sequence[Ask], warn: Callable[[str], None]) -> list[Scored | Failed]:
        rubric = self._environment.rubric
        played = await asyncio.gather(*(self._play(example, TokenClient(ask)) for ask in asks))
        for text in self._tool_errors.values():
            warn(text)
        try:
            try:
                if healthy := [state for state, failure in played if not failure]:
                    await rubric.score_group(healthy)
            finally:
                for state, _ in played:
                    if state is not None:
                        await rubric.cleanup(state)
            return [failure or self._outcome(state, warn) for state, failure in played]
        except Exception as error:
            return [failure or Failed.of("scoring", error, in_reward=True) for _, failure in played]

    async def _call_tool(self, tool: Callable[..., Any], /, **arguments: Any) -> Any:
        try:
            return await threads.call(self._threaded, tool, **arguments)
        except Exception as error:
            name = getattr(tool, "__name__", "")
            text = Failed.of(f'the tool "{name}"', error).error
            self._tool_errors.setdefault((name, type(error)), f"{text}. The model gets such errors as the result.")
            raise

    async def _play(self, example: Any, client: TokenClient) -> tuple[Any, Failed | None]:
        try:
            state = await self._environment.rollout(example, client, self._model, {})
        except Exception as error:
            return None, Failed.of("the environment", error)
        # Running out of room after some turns is a truncated rollout, not a failed one.
        if client.refusal and not (client.refusal.too_long and state["trajectory"]):
            return state, Failed(client.refusal.error)
        if problem := state.get("error"):
            raised = isinstance(problem, Exception)
            return state, Failed.of("the environment", problem) if raised else Failed(str(problem))
        if state.get("timed_out"):
            return state, Failed("the environment's own time limit ended the rollout")
        if not state["trajectory"]:
            return state, Failed("the rollout ended before the model's first turn")
        return state, None

    def _outcome(self, state: Any, warn: Callable[[str], None]) -> Scored | Failed:
        if FAILURE in state:
            name, error = state[FAILURE]
            return Failed.of(f'the reward function "{name}"', error, in_reward=True)
        if state["reward"] is None or not math.isfinite(state["reward"]):
            return Failed(f"the rubric gave the reward {state['reward']}", in_reward=True)
        broken, parts = state.get(BROKEN_METRICS, {}), state["metrics"] or {}
        for name, error in broken.items():
            warn(f'the metric "{name}" raised {type(error).__name__}. It has no weight, so the reward stands.')
        return Scored(
            reward=float(state["reward"]),
            reward_parts={name: float(value) for name, value in parts.items() if name not in broken},
            truncated=bool(state.get("is_truncated")),
            prompt=plain(state["prompt"]),
            completion=plain(state["completion"]),
            calls=[int(step["response"].id) for step in state["trajectory"]],
            parsed=any(all(_finds_answer(parser, state["completion"]) for parser in own) for own in self._parsers),
        )


def _parsers(rubric: Any) -> list[Any]:
    inner = rubric.rubrics if isinstance(rubric, vf.RubricGroup) else []
    return [parser for each in inner for parser in _parsers(each)] or [rubric.parser]


def _finds_answer(parser: Any, completion: Any) -> bool:
    try:
        return parser.parse_answer(completion) not in (None, "")
    except Exception:  # this only informs the diagnosis
        return False
