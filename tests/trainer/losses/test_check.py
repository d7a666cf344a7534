import json

import pytest
import torch

from orchestrator.algorithm import advantages
from rl_core.plugins import BUILT_IN, PluginSource
from support.runs import rl
from trainer.lab.check_advantage import check_advantage
from trainer.losses import loss
from trainer.losses.check import check


def faults(function):
    return {rule: fault for rule, fault in check(function, {}).items() if fault}


@pytest.mark.parametrize("name", BUILT_IN["loss"])
def test_the_built_in_losses_pass(name):
    source = PluginSource.find("loss", name)
    assert faults(source.load(source.read())) == {}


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


def reinforce(batch):
    return -batch.advantages * batch.logprobs


async def ask_teacher(group, models):
    return {"q": [await models.teacher.logprobs(rollout) for rollout in group.rollouts]}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (loss(reinforce, annotate=lambda group, models: {"x": [[1]] * 4}), "For the 2 turns of a rollout"),
        (loss(reinforce, annotate=lambda group, models: [1] * 4), "must return a dict"),
        (loss(reinforce, annotate=ask_teacher), 'Declare needs="teacher_logprobs"'),
        (loss(lambda b: -b.values["qq"] * b.logprobs, annotate=ask_teacher), 'Did you mean "q"'),
        (loss(reinforce, advantage=lambda groups: [1, 2]), "For the 4 rollouts of a group it gave 1"),
        (loss(reinforce, before_step=lambda batch, state: state.update(x=batch)), "it holds a LossBatch"),
        (loss(reinforce, after_step=lambda batch, state: state.update(x=float("nan"))), "finite numbers"),
        (loss(reinforce, before_step=lambda batch, state: {"x": 1}), "must return nothing"),
        (loss(reinforce, annotate=lambda group, models: {str(group.number): [1] * 4}), "the same names"),
        (
            loss(
                lambda b: (b.values["teacher_logprobs"] - b.old_logprobs) * b.logprobs,
                annotate=lambda group, models: {"teacher_logprobs": [-1] * 4},
            ),
            "The likelier the teacher finds a token",
        ),
        (lambda b: b.state.update(x=1), "may only read the state"),
        (loss(reinforce, on_environment=lambda b: -b.logprobs.sum()), "on_environment must return one value a token"),
        (loss(reinforce, on_environment=lambda b: -b.logprobs / b.mask.sum()), "when its rollout is alone"),
    ],
)
def test_each_fault_of_a_hook_is_caught_and_explained(function, message):
    assert message in "".join(faults(function).values())


@pytest.mark.parametrize("name", BUILT_IN["advantage"])
def test_the_built_in_advantages_pass(name):
    assert not any(check_advantage(name, getattr(advantages, name), {}).values())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda groups: [reward for group in groups for reward in group.rewards],
            "For the 2 groups it gave a list of 8",
        ),
        (lambda groups: [[reward / group.mean for reward in group.rewards] for group in groups], "ZeroDivisionError"),
        (lambda groups: [[group.rewards[n] for n in range(4)] for group in groups], "IndexError"),
        (lambda groups: [[-reward for reward in group.rewards] for group in groups], "Reward 1 gets the advantage -1"),
    ],
)
def test_each_fault_of_an_advantage_is_caught_and_explained(function, message):
    assert message in "".join(check_advantage("mine", function, {}).values())


def test_the_command_tells_an_advantage_from_a_loss(tmp_path):
    (tmp_path / "mine.py").write_text("def flat(gs):\n    return [0 for group in gs]\n")
    assert "which is no list" in rl("loss", "check", "mine.py:flat", status=1, cwd=tmp_path).stdout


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
