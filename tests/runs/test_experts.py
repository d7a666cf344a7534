"""Tiny mixtures of experts, through the real command. Each run passes the weight-sync check, or it would fail."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rl_checks import reference
from support.runs import assert_vllm_sampled, rl, rows, turns_of, write_config
from support.servers import serve, url_of

KINDS = ["qwen3_moe", "glm4_moe"]


def train(folder, model, lora, **settings):
    """Returns what was said, and the names of the tensors that changed."""
    settings |= {"lora": {"r": 8}} if lora else {"lora": {"enabled": False}, "learning_rate": 3e-4}
    said = rl(*write_config(folder, model, adapters={"interval": 3}, **settings)).stdout
    assert all(row["mismatch_kl"] < 1e-4 and row["grad_norm"] > 0 for row in rows(folder / "run/metrics.jsonl"))

    turns = [turns_of(each)[0] for each in rows(folder / "run/rollouts/step_4.jsonl")]
    snapshot, base = folder / "run/adapters/step_3", reference.load(model)
    trained = reference.load(model, snapshot) if lora else reference.load(snapshot)
    assert reference.mismatch(trained, turns)[0] < 1e-4 < 1e-3 < reference.mismatch(base, turns)[0]
    if lora:
        return said, set(load_file(snapshot / "adapter_model.safetensors"))
    before = base.state_dict()
    return said, {name for name, each in trained.state_dict().items() if not torch.equal(each, before[name])}


def has(names, part):
    return any(part in name for name in names)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_on_the_embedded_engine_and_routers_stay(kind, lora, tiny, tmp_path):
    _, changed = train(tmp_path, tiny(kind), lora)
    assert (has(changed, "q_proj"), has(changed, ".experts."), has(changed, ".gate.")) == (True, not lora, False)
    assert has(changed, "shared_experts") == (kind == "glm4_moe")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.tier(3)
def test_stock_vllm_on_a_cpu_takes_all_weights_but_the_routed_experts(kind, tiny, tmp_path, on_vllm):
    said, changed = train(tmp_path, tiny(kind), False, inference=on_vllm)
    assert "so they are frozen" in said
    assert_vllm_sampled(tmp_path / "run")
    assert (has(changed, "q_proj"), has(changed, ".experts.")) == (True, False)


def test_adapters_are_refused_there(tiny, tmp_path, on_vllm):
    config = write_config(tmp_path, tiny("qwen3_moe"), inference=on_vllm)
    assert "--inference.backend embedded" in rl(*config, status=2).stderr


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.tier(3)
def test_vllm_applies_every_name_once_its_cpu_kernel_is_mended(kind, lora, tiny, tmp_path, on_vllm, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    args = ["--worker-extension-cls", "support.cpu_experts.Extension"]
    with serve(tiny(kind), tmp_path / "server", lora, args=args, **on_vllm) as address, url_of(address) as url:
        _, changed = train(tmp_path, tiny(kind), lora, inference={"url": url})
    assert has(changed, ".experts.") == (not lora)
