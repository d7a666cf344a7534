"""Turns from each real engine, through the chat template and the length budget."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace

import pytest

from orchestrator.chat.template import ChatTemplate
from orchestrator.generation.router import Router
from orchestrator.generation.sampler import Sampler
from orchestrator.generation.serving import BASE, LoraServing
from orchestrator.generation.versions import Versions
from orchestrator.worker.protocol import TurnRequest
from rl_core.config import Sampling

OVERHEAD = len("^user\n$\n^assistant\n")  # ChatML's tokens around one message


@pytest.fixture
async def ask(server, tiny):
    """ask(letters) samples an answer to a prompt of so many letters, within 64 tokens."""
    warnings = []
    reporter = SimpleNamespace(warn=warnings.append, write=print)
    router = Router(Versions(None, LoraServing()), reporter)
    with suppress(asyncio.CancelledError):
        discovery = asyncio.create_task(router._discover(lambda: [server]))
        sampler = Sampler(router, ChatTemplate(str(tiny())), reporter, Sampling(max_tokens=8), 64, 0, BASE)

        async def ask(letters, rollout=0):
            return await sampler.answer(0, TurnRequest(0, 0, rollout, [{"role": "user", "content": "a" * letters}]), [])

        ask.warnings = warnings
        yield ask
        discovery.cancel()
        await discovery


async def test_a_turn_gets_only_the_room_that_is_left(ask):
    assert len((await ask(10)).sampled_ids) == 8
    assert not ask.warnings
    turn = await ask(61 - OVERHEAD)
    assert (len(turn.prompt_ids), len(turn.sampled_ids), turn.finish_reason) == (61, 3, "length")
    assert "max_seq_len = 64" in ask.warnings[0]


async def test_a_prompt_that_fills_the_budget_is_refused_and_never_cut(ask):
    answer = await ask(64 - OVERHEAD)
    assert (answer.sampled_ids, answer.too_long) == ([], True)
    assert "64 tokens" in answer.error


async def test_a_rollout_repeats_itself_and_differs_from_its_neighbour(ask):
    first, again, other = [(await ask(10, rollout)).sampled_ids for rollout in (0, 0, 1)]
    assert first == again != other
