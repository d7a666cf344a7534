"""Several ranks and replicas together, and whole weights on both engines."""

import asyncio
import json
import re
import signal

import aiohttp
import pytest
import torch
from safetensors.torch import load_file, save_file

from rl_checks import models, reference
from rl_core.config import Sampling
from rl_core.messages import Weights
from rl_core.network.client import InferenceClient, ServerLost
from support.live import Live
from support.runs import assert_engines_agree, rl, rows, turns_of, write_config
from support.servers import serve, url_of

FULL = {"lora": {"enabled": False}, "learning_rate": 1e-4}
PROMPT = list(range(40, 80))


def turns(path):
    return [turn for rollout in rows(path) for turn in turns_of(rollout)]


@pytest.mark.parametrize("settings", [{"learning_rate": 1e-3}, FULL], ids=["lora", "full"])
@pytest.mark.tier(3)
def test_two_ranks_and_two_replicas_agree_while_one_is_lost_and_returns(settings, tiny, tmp_path):
    spread = {"trainer": {"ranks": 2}, "inference": {"replicas": 2}, "max_steps": 10**6, "max_flat_steps": 0}
    with Live(tmp_path, write_config(tmp_path, tiny(), **settings, **spread)).start(fresh="inference.embedded") as live:
        live.advance(3)
        first, second = live.processes("inference")
        second.kill()
        live.advance(3)
        assert not [each for each in live.processes("inference") if each != first and each.net_connections("unix")]
        live.until(lambda: sum(len(each.net_connections("unix")) > 4 for each in live.processes("inference")) == 2)
        live.advance(3)
        first.kill()
        live.advance(3)
        live.until(lambda: live.said.count("No step is lost") >= 2)
        live.launcher.send_signal(signal.SIGINT)
        assert live.end() == 130
    metrics = rows(live.run / "metrics.jsonl")
    assert live.said.count("No step is lost") == 2
    shown_steps = [int(step) for step in re.findall(r"\] step +(\d+)/", live.said)]
    assert (shown_steps, shown_steps[-1]) == (sorted(set(shown_steps)), len(metrics))
    assert_engines_agree(metrics)
    assert reference.mismatch(reference.load(tiny()), turns(live.run / "rollouts/step_6.jsonl"))[0] > 1e-3


def test_evals_see_one_version_with_lag_and_a_run_resumes_and_exports(tiny, tmp_path):
    settings = {"max_staleness": 2, "loss": {"kl_weight": 0.01}, "eval": {"interval": 2, "num_examples": 24}}
    config = write_config(tmp_path, tiny(), **FULL, **settings, adapters={"interval": 1})
    rl(*config)
    rl(*config, "--resume", "--max-steps", 7)
    run = tmp_path / "run"
    assert max(row["staleness/max"] for row in rows(run / "metrics.jsonl")) in (1, 2)
    for step in (2, 4, 6):
        evaluated = turns(run / f"evals/task-eval-step_{step}.jsonl")
        same, later = (reference.load(run / f"adapters/step_{each}") for each in (step, step + 1))
        assert reference.mismatch(same, evaluated)[0] < 1e-8 < 1e-6 < reference.mismatch(later, evaluated)[0]

    rl("export", run, "--output", tmp_path / "exact")
    rl("export", run, "--output", tmp_path / "half", "--dtype", "bfloat16")
    evaluated = turns(run / "evals/task-eval-step_7.jsonl")
    assert reference.mismatch(reference.load(tmp_path / "exact"), evaluated)[0] < 1e-8
    assert reference.mismatch(reference.load(tmp_path / "half"), evaluated)[0] < 1e-2
    assert json.loads((tmp_path / "half/config.json").read_bytes())["dtype"] == "bfloat16"
    assert not [*(tmp_path / "exact").glob("optimizer*"), *run.glob("weights/*")]
    assert (
        "set model ="
        in rl(*config, "--lora.enabled", "true", "--start-from", run, "--output-dir", tmp_path / "b", status=2).stderr
    )


@pytest.fixture(scope="module", params=["embedded", "vllm"])
def guarded(request, tiny, tmp_path_factory):
    settings = {"python": request.getfixturevalue("vllm_python")} if request.param == "vllm" else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_API_KEY", "the key")
        with serve(tiny(), tmp_path_factory.mktemp("server"), False, backend=request.param, **settings) as address:
            yield address


async def test_no_route_answers_without_the_key(guarded):
    routes = [
        "GET /health",
        "GET /metrics",
        "GET /v1/models",
        "POST /v1/completions",
        "POST /pause",
        "POST /collective_rpc",
    ]
    async with aiohttp.ClientSession("http://localhost", connector=aiohttp.UnixConnector(guarded)) as session:
        for route in routes:
            for headers in ({}, {"Authorization": "Bearer another"}):
                assert (await session.request(*route.split(), headers=headers, json={})).status == 401


async def test_new_weights_apply_to_a_cached_prompt_and_a_request_in_flight_goes_on(guarded, tiny, tmp_path):
    first, other = (models.build("llama", tmp_path / str(spread), initializer_range=spread) for spread in (0.2, 0.1))
    for file in (first / "model.safetensors", other / "model.safetensors"):  # the trainer sends a tied head too
        tensors = {name: each.clone() for name, each in load_file(file).items()}
        save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, file, {"format": "pt"})
    async with InferenceClient(guarded) as client:

        def sample(name, tokens):
            asked = Weights(name, 0), PROMPT, Sampling(max_tokens=tokens), 0
            return asyncio.create_task(client.sample(*asked, ignore_eos=True, served_as=str(tiny())))

        await client.replace_weights(first)
        sampled, spanning = (await client.activity()).sampled_tokens, sample("old", 200)
        while (await client.activity()).sampled_tokens == sampled:
            await asyncio.sleep(0.005)
        await client.replace_weights(other)
        assert reference.mismatch(reference.load(other), [await sample("new", 8)])[0] < 1e-8
        old = reference.logprobs(reference.load(first), [turn := await spanning])[0]
        assert (old - torch.tensor(turn.logprobs))[0].abs() < 1e-4
        assert len(turn.sampled_ids) == 200

        client._boot_id = "of an earlier process"
        with pytest.raises(ServerLost, match="has restarted"):
            await sample("new", 1)


def test_a_run_with_whole_weights_agrees_with_each_engine(guarded, tiny, tmp_path):
    with url_of(guarded) as url:
        rl(*write_config(tmp_path, tiny(), **FULL, inference={"url": url}, sampling={"temperature": 0.7}))
    assert all(row["mismatch_kl"] < 1e-4 and row["grad_norm"] > 0 for row in rows(tmp_path / "run/metrics.jsonl"))
    assert (
        reference.mismatch(reference.load(tiny()), turns(tmp_path / "run/rollouts/step_4.jsonl"), temperature=0.7)[0]
        > 1e-3
    )
