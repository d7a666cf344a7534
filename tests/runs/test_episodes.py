"""Episodes of several turns, tool calls and v1 tasksets, trained together on each real engine."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from orchestrator.chat.template import ChatTemplate
from orchestrator.worker.protocol import TurnRequest
from rl_checks import models, reference
from support.envs import episodes
from support.runs import assert_vllm_sampled, env, rl, rows, turns_of, write_config

CALL = '<tool_call>{{"name":"echo","arguments":{{"x":"{}"}}}}</tool_call><|im_end|>'


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A tiny model, taught to answer the tool environment's prompt with a call."""
    folder = models.build("qwen3", tmp_path_factory.mktemp("caller"), initializer_range=0.05)
    chat, rng = ChatTemplate(str(folder)), random.Random(0)
    tools = [
        {"type": "function", "function": tool.model_dump(exclude={"strict"})}
        for tool in episodes.load_environment("tool").tool_defs
    ]
    prompt = chat.prompt_ids(TurnRequest(0, 0, 0, [{"role": "user", "content": "Go"}], tools), [], None)
    model = AutoModelForCausalLM.from_pretrained(folder)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(150):
        ids = torch.tensor([prompt + chat.text_ids(CALL.format("".join(rng.choices("abcd", k=4)))) for _ in range(2)])
        model(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=["embedded", "vllm"])
def run(request, caller, tmp_path_factory):
    folder, inference = tmp_path_factory.mktemp("episodes"), {"backend": request.param}
    envs = [env("episodes", kind, kind=kind) for kind in ("talk", "tool")] + [env("v1_letters", "v1")]
    if request.param == "vllm":
        inference["python"] = request.getfixturevalue("vllm_python")
    else:
        envs.append(env("v1_letters", "v1-0.4") | {"verifiers": "0.4.0"})
    settings = {"max_steps": 3, "batch_size": 4 * len(envs), "max_seq_len": 1024, "learning_rate": 1e-3}
    sampling = {"temperature": 0.7, "max_tokens": 70}
    rl(*write_config(folder, caller, env=envs, inference=inference, sampling=sampling, **settings))
    if request.param == "vllm":
        assert_vllm_sampled(folder / "run")
    return rows(folder / "run/metrics.jsonl"), [rows(folder / f"run/rollouts/step_{step}.jsonl") for step in (1, 2, 3)]


def test_sampler_and_trainer_agree_after_updates_that_matter(run, caller):
    metrics, steps = run
    assert all(row["mismatch_kl"] < 1e-4 and row["grad_norm"] > 0 and not row["rollouts/errors"] for row in metrics)
    turns = [turn for rollout in steps[-1] for turn in turns_of(rollout)]
    assert reference.mismatch(reference.load(caller), turns, temperature=0.7)[0] > 1e-3  # had the server ignored them


def test_each_episode_trains_as_one_sequence_of_which_only_sampled_tokens_count(run):
    metrics, steps = run
    assert {len(rollout["turns"]) for rollout in steps[0] if rollout["env"] == "talk"} == {3}
    called = [each["completion"] for each in steps[0] if each["env"] == "tool" and len(each["turns"]) == 2]
    assert any(completion[1]["role"] == "tool" and completion[1]["content"].endswith("!") for completion in called)
    for row, rollouts in zip(metrics, steps, strict=True):
        groups = {rollout["group"] for rollout in rollouts if rollout["advantage"]}
        last = [rollout["turns"][-1] for rollout in rollouts if rollout["group"] in groups]
        assert row["tokens/trained"] == sum(len(turn["prompt_ids"] + turn["sampled_ids"]) - 1 for turn in last)
        assert row["tokens/computed"] < 0.8 * row["tokens/trained"]
        assert row["tokens/sampled"] == sum(len(turn.sampled_ids) for each in rollouts for turn in turns_of(each))
        assert row["rollouts/rewritten"] == 0


def test_a_v1_taskset_is_scored_by_its_own_version_of_verifiers(run):
    row, rollout = run[0][0], next(each for each in run[1][0] if each["env"] == "v1")
    assert rollout["prompt"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"Task {rollout['example_id']}"},
    ]
    assert rollout["answer"] == "0"
    assert rollout["reward"] == pytest.approx(rollout["reward_parts"]["arbitrary"] / 2)
    assert (row["env/v1/parts/classic_api"], row.get("env/v1-0.4/parts/classic_api", 0)) == (1, 0)
