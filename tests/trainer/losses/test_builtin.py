from collections import defaultdict
from dataclasses import replace
from functools import partial
from math import log
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from trl import GRPOConfig, GRPOTrainer

from rl_checks.training import objective
from rl_core.errors import InputError
from support.objectives import apply
from trainer.losses import builtin, loss
from trainer.losses.made_up import example


def one_token(name, now, old, sampler, advantage, truncated=False, **args):
    given = {"logprobs": log(now), "old_logprobs": log(old), "sampler_logprobs": log(sampler), "advantages": advantage}
    tensors = {key: torch.tensor([[value]]) for key, value in (given | {"mask": True, "entropy": 1.0}).items()}
    batch = replace(example(), **tensors, truncated=torch.tensor([truncated]))
    values, gradient, _ = apply(objective(getattr(builtin, name), args=args), batch)
    return values.item(), gradient.item()


@pytest.mark.parametrize(
    ("name", "now", "old", "sampler", "advantage", "more", "expected"),
    [
        ("grpo", 0.2, 0.2, 0.2, 2.0, {}, (-2.0, -2.0)),
        ("grpo", 0.3, 0.2, 0.2, 1.0, {}, (-1.2, 0.0)),  # clipped: it has already risen enough
        ("grpo", 0.3, 0.2, 0.2, 1.0, {"clip_high": 0.4}, (-1.4, 0.0)),
        ("grpo", 0.3, 0.2, 0.2, -1.0, {}, (1.5, 1.5)),  # not clipped: it moved the wrong way
        ("grpo", 0.1, 0.2, 0.2, -1.0, {}, (0.8, 0.0)),
        ("grpo", 0.2, 0.2, 0.4, 1.0, {}, (-0.5, -0.5)),  # the sampler chose it twice as often as we would
        ("grpo", 0.5, 0.5, 0.1, 1.0, {}, (-2.0, -2.0)),  # a weight of 5, capped
        ("grpo", 0.5, 0.5, 0.1, 1.0, {"off_policy": "mask"}, (0.0, 0.0)),
        ("grpo", 0.3, 0.3, 0.2, 1.0, {"off_policy": "mask"}, (-1.5, -1.5)),
        ("grpo", 0.5, 0.5, 0.1, 1.0, {"off_policy": "off"}, (-1.0, -1.0)),
        ("grpo", 0.5, 0.5, 1e-60, 1.0, {}, (-2.0, -2.0)),
        ("dr_grpo", 0.22, 0.2, 0.4, 0.5, {}, (-0.275, -0.275)),
        ("dapo", 0.25, 0.2, 0.2, 1.0, {}, (-1.25, -1.25)),
        ("dapo", 0.3, 0.2, 0.2, 1.0, {}, (-1.28, 0.0)),
        ("dapo", 0.2, 0.2, 0.2, 1.0, {"truncated": True}, (0.0, 0.0)),
        ("gspo", 0.21, 0.2, 0.2, 1.0, {}, (-1.0004, 0.0)),
        ("gspo", 0.19, 0.2, 0.2, -1.0, {}, (0.9997, 0.0)),
        ("cispo", 0.4, 0.4, 0.2, 1.0, {}, (-2 * log(0.4), -2.0)),
        ("cispo", 0.8, 0.8, 0.1, -1.0, {}, (5 * log(0.8), 5.0)),
        ("dppo", 0.3, 0.3, 0.15, 1.0, {}, (-2 + 0.001 * log(2) ** 2, -2 + 0.002 * log(2))),
        ("dppo", 0.6, 0.6, 0.3, 1.0, {}, (0.001 * log(2) ** 2, 0.002 * log(2))),  # it has risen by 0.3
        ("dppo", 0.6, 0.6, 0.3, -1.0, {}, (2 + 0.001 * log(2) ** 2, 2 + 0.002 * log(2))),
        ("dppo", 0.3, 0.3, 0.6, -1.0, {}, (0.001 * log(2) ** 2, -0.002 * log(2))),
    ],
)
def test_values_and_gradients_are_those_worked_out_by_hand(name, now, old, sampler, advantage, more, expected):
    assert one_token(name, now, old, sampler, advantage, **more) == pytest.approx(expected, abs=2e-6)


def test_the_penalty_is_the_kl_divergence_even_when_the_sampler_lags():
    logits = torch.tensor([0.5, 0.3, 0.2]).log().requires_grad_()
    own, base, sampler = logits.log_softmax(0), *torch.tensor([[0.6, 0.3, 0.1], [0.3, 0.3, 0.4]]).log()
    given = {"logprobs": own, "old_logprobs": own.detach(), "ref_logprobs": base, "sampler_logprobs": sampler}
    given |= {"advantages": torch.zeros(3), "mask": torch.ones(3, dtype=torch.bool)}
    values, _ = objective(kl_weight=1)(replace(example(), **{name: each[None] for name, each in given.items()}))
    found, expected = (sampler.exp() * values[0]).sum(), (own.exp() * (own - base)).sum()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits, retain_graph=True) for each in (found, expected)))


def test_each_declaration_of_one_function_is_its_own_and_survives_partial():
    copies = [loss(builtin.grpo, average="rollout"), partial(builtin.dr_grpo, clip_high=0.3), builtin.grpo]
    assert [objective(each).average for each in copies] == ["rollout", "constant", "token"]


def averaged(loss, batch):
    logprobs = batch.logprobs.clone().requires_grad_()
    values, _ = loss(replace(batch, logprobs=logprobs))
    total = ((values * batch.mask).sum(1) * loss.weights(batch.mask.sum(1), batch.group_ids)).sum()
    return total.item(), torch.autograd.grad(total, logprobs)[0]


def in_trl(batch, mask, **settings):
    """TRL's own loss code, on a stand-in for its trainer whose model returns these logprobs."""
    logprobs = batch.logprobs.clone().requires_grad_()
    args = GRPOConfig(use_cpu=True, bf16=False, max_completion_length=16, report_to="none", **settings)
    args.steps_per_generation = 1
    own = {
        "args": args,
        "epsilon_low": args.epsilon,
        "epsilon_high": args.epsilon_high or args.epsilon,
        "use_vllm": args.loss_type != "cispo",  # which turns its off-policy weight on
        "vllm_importance_sampling_mode": args.vllm_importance_sampling_mode,
        "vllm_importance_sampling_clip_max": 2.0,
        "current_gradient_accumulation_steps": 1,
        "aux_loss_enabled": False,
        "_entropy_bonus_enabled": False,
        "_metrics": defaultdict(lambda: defaultdict(list)),
        "accelerator": SimpleNamespace(
            device="cpu", num_processes=1, gather=lambda each: each, reduce=lambda each, **_: each
        ),
        "_get_per_token_logps_and_entropies": lambda *_, **__: (logprobs, batch.entropy, None),
    }
    inputs = dict.fromkeys(["prompt_ids", "completion_ids"], batch.token_ids) | {
        "prompt_mask": mask,
        "completion_mask": mask,
        "advantages": batch.advantages[:, 0],
        "old_per_token_logps": batch.sampler_logprobs if args.loss_type == "cispo" else batch.old_logprobs,
        "sampling_per_token_logps": batch.sampler_logprobs,
        "ref_per_token_logps": batch.ref_logprobs,
        "num_items_in_batch": batch.mask.sum().float(),
    }
    total = GRPOTrainer._compute_loss(MagicMock(**vars(args) | own), None, inputs)
    return total.item(), torch.autograd.grad(total, logprobs)[0]


SEQUENCE = {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4}


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("grpo", {}, {"loss_type": "dapo"}),
        ("grpo", {"average": "rollout"}, {"loss_type": "grpo"}),
        ("grpo", {"kl_weight": 0.3}, {"loss_type": "dapo", "beta": 0.3}),
        ("grpo", {"args": {"off_policy": "mask"}}, {"vllm_importance_sampling_mode": "token_mask"}),
        ("dr_grpo", {}, {"loss_type": "dr_grpo"}),
        ("dapo", {}, {"loss_type": "dapo", "epsilon_high": 0.28}),
        ("gspo", {}, SEQUENCE),
        ("cispo", {"args": {"cap": 1.5}}, {"loss_type": "cispo", "epsilon_high": 1.5}),
    ],
)
def test_values_and_gradients_are_trls(name, ours, theirs):
    batch = example(spread=0.8)
    if "kl_weight" in ours:  # TRL's penalty has no off-policy weight
        batch = replace(batch, sampler_logprobs=batch.old_logprobs)
    mask = batch.mask & ~(batch.truncated[:, None] & (name == "dapo"))
    expected = in_trl(batch, mask.int(), **{"vllm_importance_sampling_mode": "token_truncate"} | theirs)
    found = averaged(objective(getattr(builtin, name), **ours), batch)
    assert found[0] == pytest.approx(expected[0], abs=1e-6)
    torch.testing.assert_close(found[1], expected[1])
    assert expected[1].any()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"clip_hi": 0.3}, 'Did you mean "clip_high"'),
        ({"clip_high": "x"}, "loss.args.clip_high"),
        ({"weight_cap": 0}, "greater than 0"),
        ({"off_policy": "cut"}, "'truncate', 'mask' or 'off'"),
    ],
)
def test_wrong_args_are_refused(args, message):
    with pytest.raises(InputError, match=message):
        objective(args=args)
