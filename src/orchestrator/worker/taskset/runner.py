"""Runs a verifiers v1 taskset in this process and offline, where its defaults are a cloud runtime and endpoint."""

import asyncio
import math
import os
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from aiohttp import web
from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.agent import AgentConfig
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.utils import loaders
from verifiers.v1.utils.generic import deep_merge

from orchestrator.worker import blame
from orchestrator.worker.limits import Limits, NoFirstTurn
from orchestrator.worker.protocol import Ask, Failure, Outcome, Part, Reply, Scored, Split
from orchestrator.worker.taskset import harness, rewards
from rl_core.errors import InputError, suggest

HARNESS = "tercet_chat"
ENDLESS_TASKS = 10_000  # how many are taken from a taskset without end
NO_KEY = "TERCET_NO_KEY"  # a variable that nobody sets


@dataclass
class _Session:
    """One agent's run, as our endpoint sees it."""

    ask: Ask
    answers: list[Reply] = field(default_factory=list)


class Taskset:
    eval_note, parses_thinking = "", False
    weights_range = 0.0, 1.0  # each task has its own functions, so their weights are known only once it is scored

    def __init__(self, module: ModuleType, args: dict[str, Any], model: str, limits: Limits) -> None:
        self._limits = limits
        rewards.watch_task_rewards(limits)
        name = module.__name__.lower()
        sys.modules.update({name: module, HARNESS: harness})  # verifiers finds plug-ins by importing their ids
        # It starts a tool server as `python -m MODULE`.
        home = Path(module.__file__ or "").parents[hasattr(module, "__path__")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(home)]))
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=2048)
        client = {"base_url": f"http://127.0.0.1:{self._socket.getsockname()[1]}/v1", "api_key_var": NO_KEY}
        self._context = ModelContext(model, EvalClientConfig(**client))
        self._environment = loaders.load_environment(_config(name, args, client))
        self._sessions: dict[str, _Session] = {}  # by the trace's random id, which no other program knows
        self.stated_range = getattr(self._environment.taskset, "reward_range", None)

    def examples(self, split: Split) -> list[Any]:
        taskset = self._environment.taskset
        return list(islice(taskset, ENDLESS_TASKS if taskset.INFINITE else None)) if split == "train" else []

    def texts(self, tasks: list[Any]) -> Iterator[tuple[str, str]]:
        for task in tasks:
            text = task.data.model_dump_json(exclude={"idx"})
            yield text, text

    def example_id(self, task: Any, row: int) -> int:
        return row

    def answer(self, task: Any) -> Any:
        return getattr(task.data, "answer", None)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """verifiers has no hook for a client, so it relays each model call to an endpoint of ours."""
        app = web.Application(client_max_size=2**28)
        app.router.add_post("/v1/chat/completions", self._complete)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, self._socket, backlog=2048).start()
        async with self._environment.serving(), harness.connections():
            yield

    async def run_group(self, task: Any, asks: Sequence[Ask], warn: Callable[[str], None]) -> list[Outcome]:
        return await asyncio.gather(*(self._play(task, ask, warn) for ask in asks))

    async def _play(self, task: Any, ask: Ask, warn: Callable[[str], None]) -> Outcome:
        """An episode that an outage has ended starts over."""
        for pause in blame.RETRY_PAUSES:
            outcome, may_repeat = await self._play_once(task, ask, warn)
            if not (isinstance(outcome, Failure) and outcome.blame == "outage" and may_repeat):
                return outcome
            await asyncio.sleep(pause)
        return (await self._play_once(task, ask, warn))[0]

    async def _play_once(self, task: Any, ask: Ask, warn: Callable[[str], None]) -> tuple[Outcome, bool]:
        """Returns the outcome, and whether a failure in it has not been retried yet."""
        mine: dict[str, _Session] = {}
        valueless: list[Part] = []
        rewards.valueless.set(valueless)
        # An episode includes its scoring, whose functions must be the first to time out.
        limits = replace(self._limits, timeout=2 * self._limits.timeout)
        try:
            async with limits.on_rollout(ask) as timed_ask:

                def note(trace: Any) -> None:
                    mine[trace.id] = self._sessions[trace.id] = _Session(timed_ask)

                episode = await self._environment.run_episode(task, self._context, on_trace=note)
        except Exception as error:
            return blame.describe("the environment", error), not isinstance(error, NoFirstTurn)
        finally:
            for key in mine:
                del self._sessions[key]
        for session in mine.values():
            for turn, answer in enumerate(session.answers):
                if answer.error and not (answer.too_long and turn):
                    return Failure(answer.error, blame=answer.blame), False
        for part in valueless:
            if part.failure and not part.weight:
                warn(f"{part.failure.error.partition(': ')[0]}. It has no weight, so the reward stands.")
        return _outcome(episode, mine, valueless), True

    async def _complete(self, request: web.Request) -> web.Response:
        if not (session := self._sessions.get(request.headers.get("X-Session-ID", ""))):
            raise web.HTTPForbidden
        body = await request.json()
        if body.get("stream"):
            return web.json_response({"error": {"message": "Tercet does not stream"}}, status=400)
        answer = await session.ask(body["messages"], body.get("tools") or [])
        session.answers.append(answer)
        if answer.error:
            # These words make verifiers end the rollout as truncated.
            text = f"context length: {answer.error}" if answer.too_long else answer.error
            return web.json_response({"error": {"message": text}}, status=400)
        given, sampled = len(answer.prompt_ids), len(answer.sampled_ids)
        reason = "tool_calls" if "tool_calls" in answer.message else answer.finish_reason
        return web.json_response(
            {"id": str(answer.call), "object": "chat.completion", "created": int(time.time()), "model": body["model"]}
            | {"choices": [{"index": 0, "message": answer.message, "finish_reason": reason}]}
            | {"usage": {"prompt_tokens": given, "completion_tokens": sampled, "total_tokens": given + sampled}}
        )


def _config(name: str, args: dict[str, Any], client: dict[str, str]) -> Any:
    """`args` are the taskset's settings. Its table `env` holds verifiers' settings around them, and wins over ours."""
    args = dict(args)
    chosen = args.pop("env", {})
    known = loaders.taskset_config_type(name).model_fields.keys() - {"id"}
    for key in args.keys() - known:
        raise InputError(f'it has no argument "{key}". {suggest(key, known)}')
    settings: dict[str, Any] = {"taskset": args | {"id": name}}
    roles = loaders.env_config_type(name, chosen.get("id", "")).model_fields
    agents = {role: each.default for role, each in roles.items() if isinstance(each.default, AgentConfig)}
    for role, agent in agents.items():
        settings[role] = {"client": client | {"type": "eval"}}
        if agent.runtime.type != "docker" and "runtime" not in chosen.get(role, {}):
            settings[role]["runtime"] = {"type": "subprocess"}
        if (agent.harness.id if agent.harness else loaders.default_harness_id(name)) in ("bash", "null"):
            settings[role]["harness"] = {"id": HARNESS}
    config = loaders.resolve_env_config(deep_merge(settings, chosen))
    for role, used in config.agent_harnesses().items():
        unconfined = getattr(config, role).runtime.type == "subprocess" and "runtime" not in chosen.get(role, {})
        if unconfined and loaders.harness_class(used.id).EXECUTES_CODE:
            raise InputError(
                f'its harness "{used.id}" runs the model\'s code. Choose where, by adding to its args: '
                f'env.{role}.runtime.type = "docker", or "subprocess" to run it unconfined on this machine.'
            )
    return config


def _outcome(episode: Any, sessions: dict[str, _Session], valueless: list[Part]) -> Outcome:
    if not episode.ok:
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        if not errors:
            return Failure("the episode failed, and gave no reason")
        error = errors[-1]
        text = f"the episode failed: {error.message}".splitlines()[0][:500]
        whose = blame.blame_record(error.status_code, error.traceback or "")
        return Failure(text, error.traceback or "", whose, in_reward=" scoring" in error.message)
    trained = [trace for trace in episode.traces if trace.agent.trainable]
    if len(trained) != 1:
        return Failure(f"the episode has {len(trained)} trainable agents, and Tercet trains exactly one")
    trace = trained[0]
    if not (calls := [answer.call for answer in sessions[trace.id].answers if not answer.error]):
        return Failure("the rollout ended before the model's first turn")
    if not math.isfinite(trace.reward):
        return Failure(f"the task gave the reward {trace.reward}", in_reward=True)
    parts = [Part(name, reward.weight, reward.score) for name, reward in trace.rewards.items() if reward]
    metrics = trace.metrics | {part.name: part.value for part in parts}
    messages = [message_to_wire(message) for message in trace.branches[-1].messages]
    first = next((at for at, node in enumerate(trace.branches[-1].nodes) if node.sampled), len(messages))
    return Scored(
        reward=trace.reward,
        parts=[part for part in parts + valueless if part.weight],
        metrics={name: value for name, value in metrics.items() if value is not None},
        truncated=any(each.too_long or each.finish_reason == "length" for each in sessions[trace.id].answers),
        prompt=messages[:first],
        completion=messages[first:],
        calls=calls,
    )
