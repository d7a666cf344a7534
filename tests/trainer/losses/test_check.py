import json

import pytest
import torch

from support.runs import rl
from trainer.losses import builtin, loss
from trainer.losses.check import check


def faults(function):
    return {rule: fault for rule, fault in check(function, {}).items() if fault}


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "dapo", "gspo", "cispo", "dppo"])
def test_the_built_in_losses_pass(name):
    assert faults(getattr(builtin, name)) == {}


@pytest.mark.parametrize(
    "function",
    [
        lambda b: -b.advantages * b.logprobs,
        lambda b: -b.logprobs * (b.rewards == 1)[:, None],
        lambda b: -(b.rewards[:, None] - 0.5) * b.logprobs,
        lambda b: -b.advantages * b.logprobs * (b.entropy > 1),
        lambda b: -b.advantages * b.logprobs / b.mask.sum(1, keepdim=True),
        loss(needs="entropy")(lambda b: -b.advantages * b.logprobs - 0.01 * b.entropy),
        loss(needs=["ref_logprobs"])(lambda b: -b.advantages * b.logprobs + 0.1 * (b.logprobs - b.ref_logprobs) ** 2),
    ],
)
def test_sound_losses_pass(function):
    assert faults(function) == {}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b: b.advantages * b.logprobs, "minus sign"),
        (lambda b: -b.advantages.abs() * b.logprobs, "negative advantage makes it likelier"),
        (lambda b: -b.advantages * b.logprobs.detach(), "detached"),
        (lambda b: -b.advantages * b.logprobs * torch.rand(b.mask.shape), "is random"),
        (lambda b: -b.advantages * b.logprobs / b.rewards[:, None], "reward 0 "),
        (lambda b: -b.advantages * (b.logprobs - b.old_logprobs).clamp(-1, 1).sum(1, True).exp() * b.mask, "Clamp"),
        (loss(advantage="maen")(lambda b: -b.advantages * b.logprobs), 'Did you mean "mean"'),
        (lambda b: -b.advantages * b.logprobs / b.mask.sum(), "how the batch is split"),
        (lambda b: -(b.advantages - b.advantages[b.mask].mean()) * b.logprobs, "how the batch is split"),
        (lambda b: -b.advantages * b.logprobs.mean(1, keepdim=True), "depends on padding"),
        (lambda b: -b.advantages * b.logprobs / (1 + b.entropy.detach().mean(1, keepdim=True)), "depends on padding"),
        (lambda b: -b.advantages * b.logprobs.sum(1, keepdim=True), "Padding reaches the loss"),
        (lambda b: -b.advantages * (b.logprobs - b.sampler_logprobs).exp(), "Clamp a log-ratio"),
        (lambda b: -b.advantages * (b.logprobs - b.old_logprobs).exp().clamp(max=2), "Clamp a log-ratio"),
        (loss(zero_on_flat=True)(lambda b: -(b.advantages + 0.01) * b.logprobs), "declares zero_on_flat"),
        (lambda b: -b.advantages * b.logprobs - 0.01 * b.entropy, 'needs=["entropy"]'),
        (lambda b: -b.advantages * (b.logprobs - b.ref_logprobs), 'needs=["ref_logprobs"]'),
        (loss(needs="ref_logprobs")(lambda b: -b.advantages * b.logprobs), "changes nothing"),
        (lambda b: (-b.advantages * b.logprobs).mean(), "one value a token"),
        (lambda b: (-b.advantages * b.logprobs, {"odd": torch.ones(3, 3, 3)}), 'metric "odd"'),
    ],
)
def test_each_fault_is_caught_and_explained(function, message):
    assert message in "".join(faults(function).values())


def test_a_loss_must_run_at_the_step_that_it_would_train():
    def typo(batch):
        return -batch.advantages * (batch.logprob if batch.step > 15 else batch.logprobs)

    assert "AttributeError" in check(typo, {}, step=19)["it runs"]


def test_the_command_exits_with_1_on_a_fault_and_plots(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def wrong(batch, scale=1.0):\n    return scale * batch.advantages * batch.logprobs\n"
    )
    done = rl("loss", "check", "mine.py:wrong", "--json", status=1, cwd=tmp_path)
    assert sum(not each["passed"] for each in json.loads(done.stdout)["checks"]) == 1
    rl("loss", "check", "mine:wrong,scale=-1", "--plot", "a.png", cwd=tmp_path)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
