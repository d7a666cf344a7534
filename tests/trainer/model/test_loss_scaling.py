"""fp16, against plain transformers + PEFT in fp32."""

import pytest
import torch

from rl_checks import reference
from rl_checks.training import gradient, start_policy
from rl_core.config import Lora
from support.batches import random_batch
from trainer.model.loss_scaling import NoScaling


def scaled_batch(factor):
    batch = random_batch(0)
    for rollout in (rollout for group in batch.groups for rollout in group.rollouts):
        rollout.advantage *= factor
    return batch


def errors(policy, plain, batch):
    """With loss scaling, and without."""
    expected = reference.grpo_gradient(plain, batch)
    scaled = reference.relative_error(gradient(policy, batch, 60)[0], expected)
    policy.loss_scaler = NoScaling()
    return scaled, reference.relative_error(gradient(policy, batch, 60)[0], expected)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_a_gradient_that_would_underflow_is_kept(one_rank, tiny, adapter, lora):
    weights = adapter("qwen2") if lora else None
    policy = start_policy(tiny("qwen2"), weights, dtype=torch.float16, lora=None if lora else Lora(enabled=False))
    scaled, unscaled = errors(policy, reference.load(tiny("qwen2"), weights), scaled_batch(1e-5))
    assert scaled < 0.05 < 0.1 < unscaled


def test_a_gradient_that_overflows_is_computed_again_and_counted_once(one_rank, tiny, adapter):
    policy, batch = start_policy(tiny(), adapter(), dtype=torch.float16), scaled_batch(1e5)
    found, tokens = gradient(policy, batch, 60)
    assert reference.relative_error(found, reference.grpo_gradient(reference.load(tiny(), adapter()), batch)) < 0.05
    in_fp32 = gradient(start_policy(tiny(), adapter()), batch, 60)[1]
    assert (tokens.computed, tokens.loss) == (in_fp32.computed, pytest.approx(in_fp32.loss, rel=0.02))


def test_a_loss_that_is_nan_stays_so_and_spoils_no_later_step(one_rank, tiny, adapter):
    policy = start_policy(tiny(), adapter(), dtype=torch.float16)
    assert all(each.isnan().any() for each in gradient(policy, scaled_batch(float("nan")), 60)[0].values())
    assert errors(policy, reference.load(tiny(), adapter()), scaled_batch(1e-4))[0] < 0.05
