"""What the orchestrator relies on, against the embedded engine and real vLLM alike."""

import asyncio
import uuid
from collections import Counter

import pytest
import torch

from rl_checks import reference
from rl_checks.models import END, tokenizer
from rl_core.config import Sampling
from rl_core.messages import Weights
from rl_core.network.client import InferenceClient, InferenceError
from support.servers import MAX_SEQ_LEN

PROMPT = list(range(40, 80))


@pytest.fixture
async def client(server):
    async with InferenceClient(server) as client:
        yield client


@pytest.fixture
async def load(client, adapter):
    """load(seed) serves that random adapter under a new name."""

    async def load(seed=0):
        weights = Weights(f"policy-{uuid.uuid4().hex}", seed)
        await client.load_adapter(weights.name, adapter("llama", seed))
        return weights

    yield load
    for model in (await client.models())[1:]:
        await client.unload_adapter(model["id"])


def assert_exact(turns, plain, **sampling):
    with torch.no_grad():
        for turn, expected in zip(turns, reference.logprobs(plain, turns, **sampling), strict=True):
            assert turn.logprobs == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.7}, {"top_k": 5}, {"top_k": 20, "top_p": 0.6}], ids=str)
async def test_logprobs_are_those_of_the_distribution_sampled(client, load, tiny, adapter, settings):
    weights, sampling = await load(), Sampling(max_tokens=12, temperature=0.7, **settings)
    turns = await asyncio.gather(*(client.sample(weights, PROMPT[: 5 + 4 * n], sampling, n) for n in range(8)))
    assert_exact(turns, reference.load(tiny(), adapter()), temperature=0.7, **settings)


async def test_tokens_are_drawn_as_often_as_their_logprobs_say(client, load, tiny, adapter):
    weights, sampling = await load(), Sampling(max_tokens=1, top_k=4)
    turns = await asyncio.gather(*(client.sample(weights, PROMPT, sampling, seed) for seed in range(400)))
    counts = Counter(turn.sampled_ids[0] for turn in turns)
    logits = reference.load(tiny(), adapter())(input_ids=torch.tensor([PROMPT])).logits[:, -1]
    expected = 400 * reference.distribution(logits, top_k=4)[0].exp()
    assert set(counts) == set(expected.nonzero()[:, 0].tolist())
    assert sum((count - expected[token]) ** 2 / expected[token] for token, count in counts.items()) < 21  # p = 1e-4


async def test_versions_are_served_side_by_side_on_one_prompt(client, load, tiny, adapter):
    versions, sampling = [await load(seed) for seed in range(3)], Sampling(max_tokens=10)
    for _ in range(2):  # the second time, a prefix cache has the prompt
        turns = await asyncio.gather(*(client.sample(weights, PROMPT, sampling, 0) for weights in versions * 2))
        for seed in range(3):
            assert_exact(turns[seed::3], reference.load(tiny(), adapter("llama", seed)))


async def test_a_request_in_flight_finishes_on_its_version_while_another_arrives(client, load, tiny, adapter):
    long = asyncio.create_task(client.sample(await load(0), PROMPT, Sampling(max_tokens=200), 0, ignore_eos=True))
    await asyncio.sleep(0.02)
    short = await client.sample(await load(1), PROMPT, Sampling(max_tokens=2), 0)
    assert not long.done()
    assert_exact([await long], reference.load(tiny(), adapter("llama", 0)))
    assert_exact([short], reference.load(tiny(), adapter("llama", 1)))


async def test_a_seed_fixes_the_sample(client, load):
    weights = await load()
    turns = [await client.sample(weights, PROMPT, Sampling(max_tokens=10), seed) for seed in (2**55, 2**55, 1)]
    assert turns[0].sampled_ids == turns[1].sampled_ids != turns[2].sampled_ids


async def test_the_ids_include_what_stopped_the_turn(client, load):
    weights, sampling = await load(), Sampling(max_tokens=60)
    whole = await client.sample(weights, PROMPT, sampling, 0, ignore_eos=True)
    assert (len(whole.sampled_ids), whole.finish_reason) == (60, "length")
    texts = [tokenizer().decode([token]) for token in whole.sampled_ids]
    at = next(n for n in range(1, 60) if (texts[n - 1] + texts[n]).isascii() and texts.index(texts[n]) == n)
    by_id = await client.sample(weights, PROMPT, sampling, 0, stop_ids=[whole.sampled_ids[at]], ignore_eos=True)
    sampling.stop = [texts[at - 1] + texts[at]]
    by_text = await client.sample(weights, PROMPT, sampling, 0, ignore_eos=True)
    for turn in (by_id, by_text):
        assert (turn.sampled_ids, turn.finish_reason) == (whole.sampled_ids[: at + 1], "stop")


async def test_the_end_of_text_stops_a_turn(client, load):
    weights, sampling = await load(), Sampling(max_tokens=60, temperature=2.0)
    turns = await asyncio.gather(*(client.sample(weights, PROMPT, sampling, seed) for seed in range(32)))
    assert {(turn.finish_reason, turn.sampled_ids[-1] == END) for turn in turns} == {("stop", True), ("length", False)}
    assert not any(END in turn.sampled_ids[:-1] for turn in turns)


async def test_the_whole_length_budget_is_usable_and_no_more(client, load):
    weights, prompt = await load(), [7] * (MAX_SEQ_LEN - 3)
    assert len((await client.sample(weights, prompt, Sampling(max_tokens=3), 0, ignore_eos=True)).sampled_ids) == 3
    try:
        turn = await client.sample(weights, prompt, Sampling(max_tokens=4), 0, ignore_eos=True)
    except InferenceError as error:
        assert "status 400" in str(error)
    else:  # newer versions of vLLM stop at the limit instead
        assert (len(turn.sampled_ids), turn.finish_reason) == (3, "length")


async def test_an_unloaded_version_is_refused_and_not_served_by_the_base(client, load, tiny):
    weights = await load()
    assert [model["id"] for model in await client.models()] == [str(tiny()), weights.name]
    await client.unload_adapter(weights.name)
    with pytest.raises(InferenceError, match="status 404"):
        await client.sample(weights, PROMPT, Sampling(max_tokens=1), 0)


async def test_a_folder_without_an_adapter_is_refused(client, tmp_path):
    with pytest.raises(InferenceError, match="load_lora_adapter"):
        await client.load_adapter("nothing", tmp_path)
    assert await client.is_healthy()


async def test_given_tokens_are_scored_as_plain_transformers_scores_them(client, load, tiny, adapter):
    weights, ids = await load(), [*PROMPT, *range(7, 30)]
    await client.sample(weights, ids, Sampling(max_tokens=1), 0)  # so that a prefix cache has them
    for name, plain in ((weights.name, reference.load(tiny(), adapter())), (str(tiny()), reference.load(tiny()))):
        starts = (1, 40, len(ids) - 1)
        # This shares their batch. No run mixes the base with an adapter there, which vLLM's CPU build gets wrong.
        sampling = client.sample(Weights(name, 0), PROMPT, Sampling(max_tokens=20, temperature=0.5), 0)
        *scores, _ = await asyncio.gather(*(client.score(name, ids, first) for first in starts), sampling)
        with torch.no_grad():
            expected = plain(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        for first, found in zip(starts, scores, strict=True):
            assert found == pytest.approx(expected[first - 1 :].tolist(), abs=1e-4)


async def test_a_server_spells_out_its_whole_vocabulary(client, tiny):
    ids = list(range(len(tokenizer())))
    assert await client.detokenize(str(tiny()), ids) == tokenizer().decode(ids)
