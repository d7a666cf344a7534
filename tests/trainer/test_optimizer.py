import pytest
import torch

from rl_checks import reference
from rl_checks.training import gradient, start_policy
from rl_core.config import Optimizer
from support.batches import random_batch
from trainer.optimizer import AdamW


def weights_of(policy):
    return {name: parameter.full_tensor().detach().clone() for name, parameter in policy.trained().items()}


def test_three_updates_match_plain_clipping_and_adamw(one_rank, tiny, adapter):
    policy, plain = start_policy(tiny(), adapter()), reference.load(tiny(), adapter())
    trained = {name.replace(".default", ""): each for name, each in plain.named_parameters() if each.requires_grad}
    ours = AdamW(policy.trained().values(), Optimizer(weight_decay=0.1, max_grad_norm=0.01, betas=[0.8, 0.9]))
    theirs = torch.optim.AdamW(trained.values(), lr=1e-3, weight_decay=0.1, betas=(0.8, 0.9))
    for seed in range(3):
        gradient(policy, random_batch(seed), 60)
        reference.grpo_gradient(plain, random_batch(seed))
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), 0.01).item()
        theirs.step()
        assert norm > 0.01
        assert ours.update(1e-3) == pytest.approx(norm, rel=1e-3)
    assert reference.relative_error(weights_of(policy), trained) < 1e-4


@pytest.mark.parametrize("fault", ["no gradient", "not finite"])
def test_a_step_without_a_usable_gradient_changes_nothing(one_rank, tiny, adapter, fault):
    policy, batch = start_policy(tiny(), adapter()), random_batch(0)
    optimizer = AdamW(policy.trained().values(), Optimizer(weight_decay=0.1))
    gradient(policy, batch, 60)
    optimizer.update(1e-2)  # so that there is momentum
    before = weights_of(policy)
    if fault == "not finite":
        batch.groups[0].rollouts[0].advantage = float("nan")
        gradient(policy, batch, 60)
    optimizer.update(1e-2)
    assert reference.relative_error(weights_of(policy), before) == 0
