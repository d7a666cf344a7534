import pytest
import torch

from rl_core.config import Lora
from rl_core.errors import InputError
from trainer import checks, logprobs, ranks
from trainer.policy import Policy


def plain_policy(model_dir, **lora):
    policy = Policy(str(model_dir), Lora(**lora), torch.float32, torch.device("cpu"), seed=0)
    ranks.shard(policy, torch.float32, recompute=False)
    return policy


def test_packing_that_leaks_between_sequences_is_turned_off(one_rank, tiny, monkeypatch):
    monkeypatch.setattr(checks, "can_pack", lambda model: True)
    policy = plain_policy(tiny("qwen3.5"))
    [warning] = checks.enable_fast_paths(policy, torch.float32)
    assert "packing" in warning
    assert policy.chunked
    assert not policy.packed


def test_a_head_that_disagrees_with_the_models_own_is_turned_off(one_rank, tiny, monkeypatch):
    monkeypatch.setattr(logprobs, "_rescale", lambda logits, config: logits)
    policy = plain_policy(tiny("gemma2"))
    [warning] = checks.enable_fast_paths(policy, torch.float32)
    assert "chunked head" in warning
    assert not policy.chunked


def test_the_probe_leaves_the_adapter_as_it_was(one_rank, tiny):
    policy = plain_policy(tiny())
    ups = [each for name, each in policy.adapter().items() if "lora_B" in name]
    with checks.Probe(policy).applied():
        assert all(each.full_tensor().any() for each in ups)
    assert not any(each.full_tensor().any() for each in ups)


def test_target_modules_choose_the_layers(one_rank, tiny):
    adapted = plain_policy(tiny(), target_modules=["q_proj", "v_proj"]).adapter()
    assert {name.split(".")[-3] for name in adapted} == {"q_proj", "v_proj"}
    with pytest.raises(InputError, match=r'no linear layer "qproj"\. Did you mean "q_proj"'):
        plain_policy(tiny(), target_modules=["q_proj", "qproj"])
