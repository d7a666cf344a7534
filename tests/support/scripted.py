"""Plays a real verifiers environment with replies written in advance."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from orchestrator.envs.scores import GroupOutcome, RewardScale
from orchestrator.worker.classic.runner import ClassicRunner
from orchestrator.worker.protocol import Reply, TurnRequest


def call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "type": "function", "function": function}]}


def model(script, history=None):
    """A script lists a rollout's replies: texts, messages, Answers, or functions from the messages to one of those."""
    replies = enumerate(script)

    async def ask(messages, tools):
        number, reply = next(replies)
        reply = reply(messages) if callable(reply) else reply
        message = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
        answer = (
            replace(reply, call=number)
            if isinstance(reply, Reply)
            else Reply(number, message, "stop", [1], [2], [-1.0])
        )
        if history is not None and not answer.error:
            history.append((TurnRequest(number, 0, 0, messages, tools), answer))
        return answer

    return ask


async def play(environment, *scripts, row=0, warn=pytest.fail):
    classic = ClassicRunner(environment, "model")
    return await classic.run_group(classic.examples("train")[row], list(map(model, scripts)), warn)


async def rewards(environment, *scripts, row=0):
    return [outcome.reward for outcome in await play(environment, *scripts, row=row)]


async def evaluate(environment, groups, limits=None):
    """Plays row N with the Nth list of scripts, and scores all as the orchestrator does."""
    classic, played = ClassicRunner(environment, "model", limits=limits), []
    for row, scripts in enumerate(groups):
        histories = [[] for _ in scripts]
        outcomes = await classic.run_group(classic.examples("train")[row], list(map(model, scripts, histories)), print)
        played.append(GroupOutcome("task", row, "", outcomes, histories))
    low, high = classic.stated_range or classic.weights_range
    scale = RewardScale((low, high) if low < high else (0, 1), bool(classic.stated_range))
    failures = [failure for each in played for failure in each.failures]
    return SimpleNamespace(groups=scale.score(played), failures=failures, scale=scale)
