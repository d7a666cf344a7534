"""These functions use an environment without scoring anything: to see how it prompts, and to chat with its tools."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from orchestrator.chat.messages import content_text, ends_with_prefill, is_plain_text
from orchestrator.envs.client import AnswerTurn, EnvClient
from orchestrator.envs.scores import Exchanges
from orchestrator.worker.protocol import Json, Reply, TurnRequest
from rl_core.errors import RunError


async def first_request(environment: EnvClient) -> TurnRequest:
    """Returns the messages and the tools with which the first training example begins."""
    requests = []

    async def note(request: TurnRequest, history: Exchanges) -> Reply | None:
        requests.append(request)
        return None

    await _roll_out_while_answered(environment, note)
    return requests[0]


async def chat_in(environment: EnvClient, conversation: list[Json], answer_turn: AnswerTurn) -> list[Reply | Json]:
    """Answers the conversation's last message, after the environment's system prompt and few-shot examples.

    It borrows a rollout of the first example, in which the environment runs the tools that the model calls.
    Returns the model's replies, and between them the tools' results.
    """
    opening = await first_request(environment)
    prompt = _in_place_of_question(opening.messages, conversation)
    added: list[Reply | Json] = []
    exchanges: Exchanges = []

    async def answer(request: TurnRequest, history: Exchanges) -> Reply | None:
        if history:
            last_request, _ = history[-1]
            added.extend(request.messages[len(last_request.messages) + 1 :])  # what follows the model's last reply
        messages = [*prompt, *(each.message if isinstance(each, Reply) else each for each in added)]
        chat_request = replace(request, messages=messages)
        reply = await answer_turn(chat_request, exchanges)
        exchanges.append((chat_request, reply))
        added.append(reply)
        return reply if reply.message.get("tool_calls") else None

    await _roll_out_while_answered(environment, answer)
    first = added[0]
    if ends_with_prefill(prompt) and isinstance(first, Reply) and not first.error:
        whole = content_text(prompt[-1]["content"]) + first.message["content"]
        added[0] = replace(first, message=first.message | {"content": whole})
    return added


def _in_place_of_question(messages: list[Json], conversation: list[Json]) -> list[Json]:
    if is_plain_text(messages):  # a base model continues a text, and has no turns
        return [{"role": "text", "content": conversation[-1]["content"]}]
    prefill = messages[-1:] if ends_with_prefill(messages) else []
    before = messages[: len(messages) - len(prefill)]
    while before and before[-1]["role"] == "user":
        before = before[:-1]
    return [*before, *conversation, *prefill]


async def _roll_out_while_answered(
    environment: EnvClient, answer: Callable[[TurnRequest, Exchanges], Awaitable[Reply | None]]
) -> None:
    """Runs one rollout of the first example, and cancels it at the first turn to which `answer` returns None."""
    was_asked = False
    is_over = asyncio.Event()

    async def answer_turn(request: TurnRequest, history: Exchanges) -> Reply:
        nonlocal was_asked
        was_asked = True
        reply = await answer(request, history)
        if reply:
            return reply
        is_over.set()
        return await asyncio.Future[Reply]()  # until it is cancelled

    rollout = asyncio.create_task(environment.run_group("train", 0, 1, answer_turn))
    tasks: list[asyncio.Task[Any]] = [rollout, asyncio.create_task(is_over.wait())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    if not was_asked:
        raise RunError(f'env "{environment.label}" ended before the first turn: {rollout.result().failures[0].error}')
