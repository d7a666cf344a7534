"""The model family of configs/gsm8k.toml, in bf16 on both engines, with LoRA and with all weights.

The tiny model has Qwen2.5's tied embeddings, biases, spare rows, two stop ids, sampling defaults and chat template.
"""

from importlib.resources import files

import pytest
import torch
from transformers import AutoTokenizer

from rl_checks import models, reference
from support.runs import assert_vllm_sampled, rl, rows, turns_of, write_config

WEIGHTS = {"lora": {"learning_rate": 1e-2}, "full": {"lora": {"enabled": False}, "learning_rate": 1e-3}}
STOP_IDS = {models.END, models.END_OF_TEXT}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    template = (files("trl") / "chat_templates/qwen2_5.jinja").read_text(encoding="utf-8")
    return models.build("qwen2", tmp_path_factory.mktemp("qwen2"), torch.bfloat16, template, initializer_range=0.1)


@pytest.fixture(scope="module", params=["embedded", "vllm"])
def inference(request):
    return request.getfixturevalue("on_vllm") if request.param == "vllm" else {"backend": "embedded"}


@pytest.fixture(scope="module", params=WEIGHTS)
def run(request, inference, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    settings = {"dtype": "bfloat16", "max_seq_len": 256, "batch_size": 32, "sampling": {"max_tokens": 24}}
    rl(
        *write_config(
            folder, model, inference=inference, adapters={"interval": 3}, **settings, **WEIGHTS[request.param]
        )
    )
    if inference["backend"] == "vllm":
        assert_vllm_sampled(folder / "run")
    return folder / "run"


def turns(run, step):
    return [turns_of(rollout)[0] for rollout in rows(run / f"rollouts/step_{step}.jsonl")]


def test_it_samples_from_the_trained_weights_with_none_of_the_models_own_sampling_defaults(run, model):
    snapshot, base = run / "adapters/step_3", reference.load(model)
    trained = reference.load(snapshot) if (snapshot / "config.json").exists() else reference.load(model, snapshot)
    assert reference.mismatch(base, turns(run, 1))[0] < 5e-4
    assert reference.mismatch(trained, turns(run, 4))[0] < 5e-4 < 1e-2 < reference.mismatch(base, turns(run, 4))[0]
    assert all(row["mismatch_kl"] < 5e-4 and row["grad_norm"] > 0 for row in rows(run / "metrics.jsonl"))


def test_the_prompt_is_the_templates_and_both_stop_ids_end_a_turn(run, model):
    tokenizer, first = AutoTokenizer.from_pretrained(model), rows(run / "rollouts/step_1.jsonl")[0]
    expected = tokenizer.apply_chat_template(first["prompt"], add_generation_prompt=True, return_dict=False)
    assert turns_of(first)[0].prompt_ids == expected
    assert "You are Qwen" in tokenizer.decode(expected)

    sampled = [turn for step in range(1, 5) for turn in turns(run, step)]
    assert {turn.sampled_ids[-1] for turn in sampled if turn.finish_reason == "stop"} == STOP_IDS
    assert not any(STOP_IDS & set(turn.sampled_ids[:-1]) for turn in sampled)


def test_an_id_that_the_tokenizer_lacks_is_trained_on_and_fails_no_rollout(run, model):
    assert max(token for turn in turns(run, 1) for token in turn.sampled_ids) >= len(
        AutoTokenizer.from_pretrained(model)
    )
    assert not any(row["rollouts/errors"] for row in rows(run / "metrics.jsonl"))
