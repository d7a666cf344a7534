import pytest
import torch

from rl_core.config import Lora
from rl_core.errors import InputError
from trainer.model import fast_paths, logprobs, lora
from trainer.model.attention import SdpaTreeAttention
from trainer.model.policy import Policy
from trainer.weights.probe import Probe


def plain_policy(model_dir, dtype=torch.float32, **lora):
    return Policy(str(model_dir), Lora(**lora), dtype, torch.device("cpu"), seed=0)


def test_packing_that_leaks_between_sequences_is_turned_off(one_rank, tiny, monkeypatch):
    monkeypatch.setattr(fast_paths, "takes_trees", lambda model: True)
    policy = plain_policy(tiny("qwen3.5"))
    [warning] = fast_paths.enable_fast_paths(policy)
    assert "packing" in warning
    assert policy.fast_paths == ["chunked head", "fused adapter"]


def test_a_head_that_disagrees_with_the_models_own_is_turned_off(one_rank, tiny, monkeypatch):
    monkeypatch.setattr(logprobs.LogitTransform, "of", lambda model: logprobs.LogitTransform())
    policy = plain_policy(tiny("gemma2"))
    [warning] = fast_paths.enable_fast_paths(policy)
    assert "chunked head" in warning
    assert policy.fast_paths == ["fused adapter"]


def halved(function):
    """The same values, with half the gradient."""

    def faulty(*arguments):
        result = function(*arguments)
        return result.detach() + (result - result.detach()) / 2

    return faulty


def without_a_mask(tiles, window, dtype):
    return [torch.zeros(shape, dtype=dtype) for shape in zip(tiles._query_counts, tiles._key_counts, strict=True)]


def only_causal(tiles, window, dtype):
    return [None] * len(tiles._key_counts)


FAULTS = {
    "no mask": (SdpaTreeAttention, "_make_masks", without_a_mask, "packing"),
    "a mask that joins sequences": (SdpaTreeAttention, "_make_masks", only_causal, "packing"),
    "half of attention's gradient": (SdpaTreeAttention, "attend", halved(SdpaTreeAttention.attend), "packing"),
    "half of the adapter's gradient": (
        lora._FusedLinear,
        "forward",
        halved(lora._FusedLinear.forward),
        "fused adapter",
    ),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_dropped_mask_or_a_halved_gradient_fails_in_16_bits(one_rank, tiny, fault, dtype, monkeypatch):
    *patch, path = FAULTS[fault]
    assert fast_paths.enable_fast_paths(plain_policy(tiny("qwen2"), dtype)) == []
    monkeypatch.setattr(*patch)
    [warning] = fast_paths.enable_fast_paths(plain_policy(tiny("qwen2"), dtype))
    assert f'"{path}"' in warning


def test_a_kernel_that_the_device_lacks_is_turned_off(one_rank, tiny):
    policy = plain_policy(tiny())
    [warning] = fast_paths.enable_fast_paths(policy, ["packing", "FlashAttention"])
    assert "FlashAttention" in warning
    assert policy.layout == "tree"


def test_the_probe_leaves_the_adapter_as_it_was(one_rank, tiny):
    policy = plain_policy(tiny())
    ups = [each for name, each in policy.trained().items() if "lora_B" in name]
    with Probe(policy).applied():
        assert all(each.full_tensor().any() for each in ups)
    assert not any(each.full_tensor().any() for each in ups)


def test_target_modules_choose_the_layers(one_rank, tiny):
    adapted = plain_policy(tiny(), target_modules=["q_proj", "v_proj"]).trained()
    assert {name.split(".")[-3] for name in adapted} == {"q_proj", "v_proj"}
    with pytest.raises(InputError, match=r'no linear layer "qproj"\. Did you mean "q_proj"'):
        plain_policy(tiny(), target_modules=["q_proj", "qproj"])
