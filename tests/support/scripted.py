"""Plays a real verifiers environment with replies written in advance."""

import json

import pytest

from orchestrator.worker.classic import Classic
from orchestrator.worker.protocol import Answer


def call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "type": "function", "function": function}]}


def model(script):
    """A script lists a rollout's replies: texts, messages, Answers, or functions from the messages to one of those."""
    replies = enumerate(script)

    async def ask(messages, tools):
        number, reply = next(replies)
        reply = reply(messages) if callable(reply) else reply
        message = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
        return reply if isinstance(reply, Answer) else Answer(number, message, "stop", [1], [2], [-1.0])

    return ask


async def play(environment, *scripts, row=0, warn=pytest.fail):
    classic = Classic(environment, "model")
    return await classic.run_group(classic.examples("train")[row], list(map(model, scripts)), warn)


async def rewards(environment, *scripts, row=0):
    return [outcome.reward for outcome in await play(environment, *scripts, row=row)]
