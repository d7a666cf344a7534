from types import SimpleNamespace

import pytest
import torch

from rl_core.errors import InputError
from trainer.losses import bind, grpo


def loss_and_gradient(loss, now, old, sampler, advantage):
    logprobs = torch.tensor([[now]]).log().requires_grad_()
    old, sampler = (torch.tensor([[each]], dtype=torch.float64).log().float() for each in (old, sampler))
    value = loss(SimpleNamespace(logprobs=logprobs, old_logprobs=old, sampler_logprobs=sampler, advantages=advantage))
    value.backward()
    return value.item(), logprobs.grad.item()


@pytest.mark.parametrize(
    ("now", "old", "sampler", "advantage", "expected"),
    [
        (0.2, 0.2, 0.2, 2.0, (-2.0, -2.0)),
        (0.3, 0.2, 0.2, 1.0, (-1.2, 0.0)),  # clipped: it has already risen enough
        (0.3, 0.2, 0.2, -1.0, (1.5, 1.5)),  # not clipped: it moved the wrong way
        (0.1, 0.2, 0.2, -1.0, (0.8, 0.0)),
        (0.2, 0.2, 0.4, 1.0, (-0.5, -0.5)),  # the sampler chose it twice as often as we would
        (0.5, 0.5, 0.1, 1.0, (-2.0, -2.0)),  # a weight of 5, capped
        (0.5, 0.5, 1e-60, 1.0, (-2.0, -2.0)),
    ],
)
def test_grpo_gives_the_values_worked_out_by_hand(now, old, sampler, advantage, expected):
    assert loss_and_gradient(grpo, now, old, sampler, advantage) == pytest.approx(expected, abs=1e-6)


def test_args_reach_the_loss():
    loss = bind(grpo, {"clip_high": 0.28}).function
    assert loss_and_gradient(loss, 0.3, 0.2, 0.2, 1.0) == pytest.approx((-1.28, 0))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"clip_hi": 0.3}, 'Did you mean "clip_high"'),
        ({"clip_high": "x"}, "loss.args.clip_high"),
        ({"weight_cap": 0}, "greater than 0"),
    ],
)
def test_wrong_args_are_refused(args, message):
    with pytest.raises(InputError, match=message):
        bind(grpo, args)
