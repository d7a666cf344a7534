"""Turns from each real engine, through the chat template and the length budget."""

from types import SimpleNamespace

import pytest

from orchestrator.chat import Chat
from orchestrator.sampler import Sampler
from orchestrator.versions import Versions
from orchestrator.worker.protocol import AskTurn
from rl_core.client import InferenceClient
from rl_core.config import Sampling
from rl_core.messages import Weights

OVERHEAD = len("^user\n$\n^assistant\n")  # ChatML's tokens around one message


@pytest.fixture
async def ask(server, tiny):
    """ask(letters) samples an answer to a prompt of so many letters, within 64 tokens."""
    async with InferenceClient(server) as client:
        weights = Weights(str(tiny()), 0)
        warnings = []
        reporter = SimpleNamespace(warn=warnings.append)
        sampler = Sampler(
            client, Versions(client, None), Chat(str(tiny())), reporter, Sampling(max_tokens=8), 64, 0, weights
        )

        async def ask(letters, rollout=0):
            return await sampler.answer(0, AskTurn(0, 0, rollout, [{"role": "user", "content": "a" * letters}]), [])

        ask.warnings = warnings
        yield ask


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
