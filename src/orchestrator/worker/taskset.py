"""Runs a verifiers v1 taskset in this process and offline, where its defaults are a cloud runtime and endpoint."""

import asyncio
import math
import os
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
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

from orchestrator.worker import harness
from orchestrator.worker.protocol import Answer, Ask, Failed, Scored, Split
from rl_core.errors import InputError, suggest

HARNESS = "tercet_chat"
ENDLESS_TASKS = 10_000  # how many are taken from a taskset without end
NO_KEY = "TERCET_NO_KEY"  # a variable that nobody sets


@dataclass
class _Session:
    """One agent's run, as our endpoint sees it."""

    ask: Ask
    answers: list[Answer] = field(default_factory=list)


class Taskset:
    eval_note = ""

    def __init__(self, module: ModuleType, args: dict[str, Any], model: str) -> None:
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
        self.reward_range = getattr(self._environment.taskset, "reward_range", None)

    def examples(self, split: Split) -> list[Any]:
        taskset = self._environment.taskset
        return list(islice(taskset, ENDLESS_TASKS if taskset.INFINITE else None)) if split == "train" else []

    def identity(self, task: Any) -> str:
        return task.data.model_dump_json(exclude={"idx"})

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

    async def run_group(self, task: Any, asks: Sequence[Ask], warn: Callable[[str], None]) -> list[Scored | Failed]:
        return await asyncio.gather(*(self._play(task, ask) for ask in asks))

    async def _play(self, task: Any, ask: Ask) -> Scored | Failed:
        mine: dict[str, _Session] = {}

        def note(trace: Any) -> None:
            mine[trace.id] = self._sessions[trace.id] = _Session(ask)

        try:
            return _outcome(await self._environment.run_episode(task, self._context, on_trace=note), mine)
        except Exception as error:
            return Failed.of("the environment", error)
        finally:
            for key in mine:
                del self._sessions[key]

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


def _outcome(episode: Any, sessions: dict[str, _Session]) -> Scored | Failed:
    for session in sessions.values():
        for turn, answer in enumerate(session.answers):
            if answer.error and not (answer.too_long and turn):
                return Failed(answer.error)
    if not episode.ok:
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        text, details = (errors[-1].message, errors[-1].traceback) if errors else ("it gave no reason", "")
        return Failed(f"the episode failed: {text}".splitlines()[0][:500], details or "", " scoring" in text)
    trained = [trace for trace in episode.traces if trace.agent.trainable]
    if len(trained) != 1:
        return Failed(f"the episode has {len(trained)} trainable agents, and Tercet trains exactly one")
    trace = trained[0]
    if not (calls := [answer.call for answer in sessions[trace.id].answers if not answer.error]):
        return Failed("the rollout ended before the model's first turn")
    if not math.isfinite(trace.reward):
        return Failed(f"the task gave the reward {trace.reward}", in_reward=True)
    parts = trace.metrics | {name: reward.score for name, reward in trace.rewards.items() if reward}
    messages = [message_to_wire(message) for message in trace.branches[-1].messages]
    first = next((at for at, node in enumerate(trace.branches[-1].nodes) if node.sampled), len(messages))
    return Scored(
        reward=trace.reward,
        reward_parts={name: value for name, value in parts.items() if value is not None},
        truncated=any(each.too_long or each.finish_reason == "length" for each in sessions[trace.id].answers),
        prompt=messages[:first],
        completion=messages[first:],
        calls=calls,
    )
