"""Whole runs in fp32, in which the trainer must see the very probabilities that the server sampled from."""

import pytest
import torch
from safetensors.torch import load_file

from rl_checks import reference
from support.runs import assert_vllm_sampled, rl, rows, turns_of, write_config
from support.servers import url_of


def learning_steps(folder):
    metrics = rows(folder / "run/metrics.jsonl")
    assert [row["step"] for row in metrics] == [1, 2, 3, 4]
    assert all(row["grad_norm"] > 0 and row["staleness/max"] == 0 for row in metrics)
    return metrics


def test_sampler_and_trainer_agree_after_updates(tiny, tmp_path):
    """test_episodes.py shows the same on both engines."""
    kind = "qwen3.5-vl"
    rl(*write_config(tmp_path, tiny(kind), sampling={"temperature": 0.7}))

    assert max(row["mismatch_kl"] for row in learning_steps(tmp_path)) < 1e-4
    # The updates are large enough that a server which ignored them would have failed.
    turns = [turn for rollout in rows(tmp_path / "run/rollouts/step_4.jsonl") for turn in turns_of(rollout)]
    assert reference.mismatch(reference.load(tiny(kind)), turns, temperature=0.7)[0] > 1e-2

    rl("export", tmp_path / "run", "--output", tmp_path / "merged", "--merge")
    models = reference.load(tmp_path / "merged"), reference.load(tiny(kind), tmp_path / "run/final")
    merged, adapted = (torch.cat(reference.logprobs(model, turns)) for model in models)
    assert (merged - adapted).abs().max() < 1e-3
    assert "vllm/" in rl("export", tmp_path / "run", "--output", tmp_path / "adapter").stdout
    assert all("language_model" in name for name in load_file(tmp_path / "adapter/vllm/adapter_model.safetensors"))


def test_vllm_applies_the_adapter_of_a_checkpoint_with_a_vision_tower(tiny, tmp_path, on_vllm):
    # On a CPU, vLLM runs recurrent layers only in bf16 and without its prefix cache.
    inference = on_vllm | {"args": ["--no-enable-prefix-caching"]}
    rl(*write_config(tmp_path, tiny("qwen3.5-vl"), dtype="bfloat16", inference=inference))
    assert_vllm_sampled(tmp_path / "run")

    turns = [turn for rollout in rows(tmp_path / "run/rollouts/step_4.jsonl") for turn in turns_of(rollout)]
    assert (
        learning_steps(tmp_path)[-1]["mismatch_kl"]
        < reference.mismatch(reference.load(tiny("qwen3.5-vl")), turns)[0] / 10
    )


@pytest.mark.parametrize("cut", [{"top_p": 0.7}, {"top_k": 5}], ids=["top_p", "top_k"])
def test_top_p_and_top_k_do_not_bias_the_ratio(cut, server, tiny, tmp_path):
    with url_of(server) as url:
        rl(*write_config(tmp_path, tiny(), sampling={"temperature": 0.7} | cut, inference={"url": url}))

    for row in learning_steps(tmp_path):
        assert row["mismatch_kl"] < 1e-3
        assert row["mismatch_median"] < 1e-4
    # Step 1 was sampled from the base model. A trainer that knew only of the temperature would miss both bounds.
    turns = [turn for rollout in rows(tmp_path / "run/rollouts/step_1.jsonl") for turn in turns_of(rollout)]
    uncorrected_kl, uncorrected_median = reference.mismatch(reference.load(tiny()), turns, temperature=0.7)
    assert uncorrected_kl > 1e-2
    assert uncorrected_median > 1e-2


def test_ratios_stay_finite_in_bf16_with_lag_and_a_narrow_choice(tiny, tmp_path):
    settings = {"dtype": "bfloat16", "max_staleness": 2, "learning_rate": 0.02, "sampling": {"top_k": 3, "top_p": 0.7}}
    rl(*write_config(tmp_path, tiny(), **settings))

    metrics = rows(tmp_path / "run/metrics.jsonl")
    assert max(row["staleness/max"] for row in metrics) == 2
    assert all(row["mismatch_kl"] is not None and row["grad_norm"] > 0 for row in metrics)  # null if not finite
