"""Runs a verifiers v1 taskset in this process. An example is one of its tasks, and a rollout is one episode."""

import asyncio
import math
import os
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.utils import loaders

from orchestrator.worker import blame, patches
from orchestrator.worker.fingerprints import ExampleText
from orchestrator.worker.limits import Limits, NoFirstTurn
from orchestrator.worker.protocol import CallModel, Failure, Json, Outcome, Reply, RewardPart, ScoredRollout, Split
from orchestrator.worker.reward_parts import warn_of_failed_metrics
from orchestrator.worker.runner import Warn
from orchestrator.worker.taskset import harness
from orchestrator.worker.taskset.config import CHAT_HARNESS_ID, build_config
from orchestrator.worker.taskset.endpoint import AgentSession, ModelEndpoint
from orchestrator.worker.taskset.rewards import TaskRewardRecorder

MAX_ENDLESS_TASKS = 10_000  # how many are taken from a taskset without end
UNSET_KEY_VARIABLE = "TERCET_NO_KEY"  # nobody sets it, since our endpoint needs no API key


@dataclass
class _EpisodeAttempt:
    """Holds what one attempt at an episode has come to."""

    outcome: Outcome
    is_final: bool = False  # true if a model call failed, since the orchestrator has already waited for the server

    @property
    def may_start_over(self) -> bool:
        return isinstance(self.outcome, Failure) and self.outcome.blame == "outage" and not self.is_final


class TasksetRunner:
    """Rolls out and scores the groups of a v1 taskset. `EnvRunner` describes its interface."""

    eval_note = ""
    parses_thinking = False
    weights_range = (0.0, 1.0)  # each task has its own functions, so their weights are known only once it is scored

    def __init__(self, module: ModuleType, args: Json, model: str, limits: Limits) -> None:
        # An episode includes its scoring, whose functions must be the first to time out.
        self._episode_limits = replace(limits, timeout=2 * limits.timeout)
        self._rewards = TaskRewardRecorder(limits)
        patches.wrap_task_rewards(self._rewards.wrap)

        # verifiers finds a taskset or a harness by importing its id.
        taskset_id = module.__name__.lower()
        sys.modules[taskset_id] = module
        sys.modules[CHAT_HARNESS_ID] = harness
        _let_children_import(module)

        self._endpoint = ModelEndpoint()
        client_settings = {"base_url": self._endpoint.url, "api_key_var": UNSET_KEY_VARIABLE}
        self._model_context = ModelContext(model, EvalClientConfig(**client_settings))
        self._environment = loaders.load_environment(build_config(taskset_id, args, client_settings))
        self.stated_range = getattr(self._environment.taskset, "reward_range", None)

    def examples(self, split: Split) -> list[Any]:
        if split != "train":
            return []
        taskset = self._environment.taskset
        limit = MAX_ENDLESS_TASKS if taskset.INFINITE else None
        return list(islice(taskset, limit))

    def texts(self, tasks: list[Any]) -> Iterator[ExampleText]:
        for task in tasks:
            text = task.data.model_dump_json(exclude={"idx"})
            yield ExampleText(identity=text, contents=text)

    def example_id(self, task: Any, row: int) -> int:
        return row

    def answer(self, task: Any) -> Any:
        return getattr(task.data, "answer", None)

    def info(self, task: Any) -> Json:
        return task.data.model_dump(mode="json")

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        await self._endpoint.start()
        async with self._environment.serving(), harness.shared_connections():
            yield

    async def run_group(self, task: Any, model_calls: Sequence[CallModel], warn: Warn) -> list[Outcome]:
        return await asyncio.gather(*(self._roll_out(task, call_model, warn) for call_model in model_calls))

    async def _roll_out(self, task: Any, call_model: CallModel, warn: Warn) -> Outcome:
        """Runs one episode, which starts over if an outage ends it."""
        for pause in blame.RETRY_PAUSES:
            attempt = await self._roll_out_once(task, call_model, warn)
            if not attempt.may_start_over:
                return attempt.outcome
            await asyncio.sleep(pause)
        attempt = await self._roll_out_once(task, call_model, warn)
        return attempt.outcome

    async def _roll_out_once(self, task: Any, call_model: CallModel, warn: Warn) -> _EpisodeAttempt:
        parts_without_value = self._rewards.begin_rollout()
        try:
            episode, sessions = await self._run_episode(task, call_model)
        except Exception as error:
            failure = blame.describe("the environment", error)
            return _EpisodeAttempt(failure, is_final=isinstance(error, NoFirstTurn))
        for session in sessions.values():
            refusal = _first_refusal(session.replies)
            if refusal:
                return _EpisodeAttempt(Failure(refusal.error, blame=refusal.blame), is_final=True)
        warn_of_failed_metrics(parts_without_value, warn)
        return _EpisodeAttempt(_outcome(episode, sessions, parts_without_value))

    async def _run_episode(self, task: Any, call_model: CallModel) -> tuple[Any, dict[str, AgentSession]]:
        """Returns verifiers' record of the episode, and the session of each agent by the id of its trace."""
        sessions: dict[str, AgentSession] = {}
        try:
            async with self._episode_limits.on_rollout(call_model) as timed_call_model:

                def open_session(trace: Any) -> None:
                    sessions[trace.id] = AgentSession(timed_call_model)
                    self._endpoint.sessions[trace.id] = sessions[trace.id]

                episode = await self._environment.run_episode(task, self._model_context, on_trace=open_session)
        finally:
            for trace_id in sessions:
                del self._endpoint.sessions[trace_id]
        return episode, sessions


def _let_children_import(module: ModuleType) -> None:
    """Puts the module on PYTHONPATH, because verifiers starts a tool server as `python -m MODULE`."""
    folder = Path(module.__file__ or "").parent
    is_package = hasattr(module, "__path__")
    if is_package:
        folder = folder.parent
    earlier = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = f"{earlier}{os.pathsep}{folder}" if earlier else str(folder)


def _first_refusal(replies: list[Reply]) -> Reply | None:
    """Returns the first reply whose error fails the rollout. Running out of room after some turns only truncates it."""
    for turn, reply in enumerate(replies):
        is_truncated = reply.too_long and turn > 0
        if reply.error and not is_truncated:
            return reply
    return None


def _outcome(episode: Any, sessions: dict[str, AgentSession], parts_without_value: list[RewardPart]) -> Outcome:
    if not episode.ok:
        return _episode_failure(episode)
    trainable = [trace for trace in episode.traces if trace.agent.trainable]
    if len(trainable) != 1:
        return Failure(f"the episode has {len(trainable)} trainable agents, and Tercet trains exactly one")
    (trace,) = trainable
    replies = sessions[trace.id].replies
    calls = [reply.call for reply in replies if not reply.error]
    if not calls:
        return Failure("the rollout ended before the model's first turn")
    if not math.isfinite(trace.reward):
        return Failure(f"the task gave the reward {trace.reward}", in_reward=True)

    parts = [RewardPart(name, reward.weight, reward.score) for name, reward in trace.rewards.items() if reward]
    metrics = trace.metrics | {part.name: part.value for part in parts}
    prompt, completion = _prompt_and_completion(trace.branches[-1])
    return ScoredRollout(
        reward=trace.reward,
        parts=[part for part in parts + parts_without_value if part.weight],
        metrics={name: value for name, value in metrics.items() if value is not None},
        truncated=any(reply.too_long or reply.finish_reason == "length" for reply in replies),
        prompt=prompt,
        completion=completion,
        calls=calls,
    )


def _episode_failure(episode: Any) -> Failure:
    errors = list(episode.errors)
    for trace in episode.traces:
        errors.extend(trace.errors)
    if not errors:
        return Failure("the episode failed, and gave no reason")
    error = errors[-1]
    traceback_text = error.traceback or ""
    return Failure(
        error=blame.first_line(f"the episode failed: {error.message}"),
        details=traceback_text,
        blame=blame.blame_record(error.status_code, traceback_text),
        in_reward=" scoring" in error.message,  # verifiers names the stage only in its message
    )


def _prompt_and_completion(branch: Any) -> tuple[list[Json], list[Json]]:
    """Splits a conversation before the model's first message."""
    messages = [message_to_wire(message) for message in branch.messages]
    for index, node in enumerate(branch.nodes):
        if node.sampled:
            return messages[:index], messages[index:]
    return messages, []
