"""Runs a classic verifiers environment. Unlike in its own `run_group`, a rollout that fails spoils no other."""

import asyncio
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from orchestrator.worker import blame, patches
from orchestrator.worker.classic import rubrics
from orchestrator.worker.classic.client import TokenClient, to_openai_messages
from orchestrator.worker.classic.rewards import PARTS, TURN_REWARDS, RewardRecorder, turn_rewards
from orchestrator.worker.classic.tools import ToolRecorder
from orchestrator.worker.fingerprints import ExampleText
from orchestrator.worker.limits import Limits, NoFirstTurn
from orchestrator.worker.protocol import CallModel, Failure, Json, Outcome, RewardPart, ScoredRollout, Split
from orchestrator.worker.reward_parts import as_reward, warn_of_failed_metrics
from orchestrator.worker.runner import Warn
from orchestrator.worker.threads import Caller, ThreadedCaller, is_being_cancelled

EXAMPLES_PER_READ = 1000
IDENTITY_COLUMNS = ("prompt", "answer", "info")  # two examples that agree in these are the same


@dataclass
class _ClassicRollout:
    """Holds what one attempt at a rollout has left."""

    state: Any  # verifiers' record of it, or None if the environment raised
    failure: Failure | None = None
    may_start_over: bool = False  # whether an outage has ended it, and nothing has retried that yet


class ClassicRunner:
    """Rolls out and scores the groups of a classic environment. `EnvRunner` describes its interface."""

    def __init__(
        self, environment: Any, model: str, caller: Caller | None = None, limits: Limits | None = None
    ) -> None:
        caller = caller or ThreadedCaller()
        self._environment = environment
        self._model = model
        self._limits = limits or Limits()
        self._parsers = rubrics.Parsers(environment)
        self.stated_range = getattr(environment, "reward_range", None)
        self.weights_range = rubrics.weights_range(environment)
        self.eval_note = getattr(environment, "_eval_note", "")  # our own `dataset` environment sets it
        self.parses_thinking = self._parsers.need_thinking()

        patches.wrap_rubric_rewards(RewardRecorder(caller, self._limits).wrap)
        self._tools = ToolRecorder(caller)
        patches.call_tools_through(self._tools.call)

    def examples(self, split: Split) -> Any:
        if split == "train":
            return self._environment.build_dataset()
        return self._environment.build_eval_dataset()

    def texts(self, examples: Any) -> Iterator[ExampleText]:
        for columns in examples.iter(EXAMPLES_PER_READ):
            for cells in zip(*columns.values(), strict=True):
                row = dict(zip(columns, cells, strict=True))
                identity = json.dumps([row.pop(name, None) for name in IDENTITY_COLUMNS], default=str)
                other_columns = json.dumps(row, default=str)
                yield ExampleText(identity, identity + other_columns)

    def example_id(self, example: Any, row: int) -> int:
        stated_id = example.get("example_id")
        return stated_id if isinstance(stated_id, int) else row

    def answer(self, example: Any) -> Any:
        return example.get("answer")

    def info(self, example: Any) -> Json:
        info = example.get("info") or {}
        other_columns = {name: cell for name, cell in example.items() if name not in IDENTITY_COLUMNS}
        return other_columns | (json.loads(info) if isinstance(info, str) else info)

    def serving(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def run_group(self, example: Any, model_calls: Sequence[CallModel], warn: Warn) -> list[Outcome]:
        rollouts = await asyncio.gather(*(self._roll_out(example, call_model) for call_model in model_calls))
        for warning in self._tools.warnings:
            warn(warning)
        finished = [rollout for rollout in rollouts if not rollout.failure]
        if finished:
            await self._score(finished)
        for rollout in rollouts:
            try:
                await self._clean_up(rollout)
            except Exception as error:
                warn(blame.describe("the rubric's cleanup", error).error)
        return [rollout.failure or self._outcome(rollout.state, warn) for rollout in rollouts]

    async def _roll_out(self, example: Any, call_model: CallModel) -> _ClassicRollout:
        """Runs one rollout. An environment that meets an outage outside a tool has lost its place, and starts over."""
        for pause in blame.RETRY_PAUSES:
            rollout = await self._roll_out_once(example, call_model)
            if not rollout.may_start_over:
                return rollout
            await self._clean_up(rollout)
            await asyncio.sleep(pause)
        return await self._roll_out_once(example, call_model)

    async def _roll_out_once(self, example: Any, call_model: CallModel) -> _ClassicRollout:
        service_failures = self._tools.begin_rollout()
        state = None
        problem = None
        try:
            async with self._limits.on_rollout(call_model) as timed_call_model:
                client = TokenClient(timed_call_model)
                state = await self._environment.rollout(example, client, self._model, {})
                problem = state.get("error")
        except Exception as error:
            problem = error
        except asyncio.CancelledError as error:
            if is_being_cancelled():
                raise
            problem = error  # the environment awaited a task that it had cancelled

        if service_failures:
            return _ClassicRollout(state, service_failures[0])
        if client.refusal:
            # Running out of room after some turns makes a truncated rollout, not a failed one.
            is_truncated = client.refusal.too_long and client.turns > 0
            if not is_truncated:
                return _ClassicRollout(state, Failure(client.refusal.error, blame=client.refusal.blame))
        if isinstance(problem, BaseException):
            failure = blame.describe("the environment", problem)
            may_start_over = failure.blame == "outage" and not isinstance(problem, NoFirstTurn)
            return _ClassicRollout(state, failure, may_start_over)
        assert state is not None
        if problem:
            return _ClassicRollout(state, Failure(str(problem)))
        if state.get("timed_out"):
            return _ClassicRollout(state, Failure("the environment's own time limit ended the rollout"))
        if not state["trajectory"]:
            return _ClassicRollout(state, Failure("the rollout ended before the model's first turn"))
        return _ClassicRollout(state)

    async def _score(self, rollouts: list[_ClassicRollout]) -> None:
        """Has the rubric score the rollouts. If its own code raises, the rollouts that cause that get a failure."""
        rubric = self._environment.rubric
        states = [rollout.state for rollout in rollouts]
        for state in states:
            state.setdefault(TURN_REWARDS, turn_rewards(state))

        async def score_once() -> None:
            for state in states:
                state[PARTS] = []
            await rubric.score_group(states)

        try:
            await blame.retry_outages(score_once)
        except Exception as error:
            failure = blame.describe("scoring", error, in_reward=True)
            if len(rollouts) > 1 and failure.blame == "model" and not rubric.has_group_rewards:
                for rollout in rollouts:  # scoring each alone shows which of them are the cause
                    await self._score([rollout])
            else:
                for rollout in rollouts:
                    rollout.failure = failure

    async def _clean_up(self, rollout: _ClassicRollout) -> None:
        if rollout.state is not None:
            await self._environment.rubric.cleanup(rollout.state)

    def _outcome(self, state: Any, warn: Warn) -> Outcome:
        reward = state["reward"]
        if reward is None or not math.isfinite(reward):
            return Failure(f"the rubric gave the reward {reward}", in_reward=True)
        try:
            by_turn = [as_reward(each) for each in state[TURN_REWARDS]]
        except (TypeError, ValueError):
            return Failure(f"the turns have the rewards {state[TURN_REWARDS]!r:.100}", in_reward=True)
        parts: list[RewardPart] = state[PARTS]
        warn_of_failed_metrics(parts, warn)
        return ScoredRollout(
            reward=float(reward),
            parts=[part for part in parts if part.weight],
            metrics=_metrics(state, parts),
            truncated=bool(state.get("is_truncated")),
            prompt=to_openai_messages(state["prompt"]),
            completion=to_openai_messages(state["completion"]),
            calls=[int(step["response"].id) for step in state["trajectory"]],
            parsed=self._parsers.find_answer(state["completion"]),
            turn_rewards=by_turn,
            feedback=str(state.get("feedback") or ""),
        )


def _metrics(state: Any, parts: list[RewardPart]) -> dict[str, float]:
    """Returns the rubric's metrics, without the 0 that stands in for a function that failed or returned None."""
    names_with_value = {part.name for part in parts if part.value is not None}
    left_out = {part.name for part in parts} - names_with_value
    if not any(part.weight for part in parts if part.name == "num_turns"):
        left_out.add("num_turns")  # verifiers adds this count to every rubric, and a rollout's turns already give it
    metrics = state["metrics"] or {}
    return {name: float(value) for name, value in metrics.items() if name not in left_out}
