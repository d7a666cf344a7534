"""Each built-in algorithm against values that were worked out by hand."""

import subprocess
import sys
from dataclasses import replace
from math import log
from unittest.mock import AsyncMock, Mock

import pytest
import torch

from rl_core.config.algorithms import HAVE_NO_ADVANTAGE, NEED_A_TEACHER
from rl_core.plugins import ALGORITHMS, BUILT_IN, PluginSource
from support.algorithms import built_in
from support.objectives import apply
from trainer.algorithms import judge, opsd
from trainer.losses.made_up import environment_example, example, example_groups


def one_token(name, now, sampler, advantage, old=None, teacher=1.0, **args):
    given = {"logprobs": log(now), "old_logprobs": log(old or now), "sampler_logprobs": log(sampler)}
    given |= {"advantages": advantage, "mask": True, "entropy": 1.0}
    tensors = {key: torch.tensor([[value]]) for key, value in given.items()}
    values = {"teacher_logprobs": torch.tensor([[log(teacher)]])}
    batch = replace(example(), **tensors, rewards=torch.tensor([0.5]), values=values)
    values, gradient, _ = apply(built_in(name, **args), batch)
    return values.item(), gradient.item()


@pytest.mark.parametrize(
    ("name", "now", "sampler", "advantage", "more", "expected"),
    [
        ("ipo", 0.4, 0.2, 1.0, {}, (-2.0, -2.0)),
        ("ipo", 0.6, 0.2, -1.0, {}, (0.0, 0.0)),  # it has moved by 0.4, which counts even against the advantage
        ("ipo", 0.6, 0.2, 1.0, {"penalty": 0.5}, (0.5 * log(3) ** 2, log(3))),
        ("sapo", 0.2, 0.2, 1.0, {}, (-2.0, -1.0)),
        ("sapo", 0.4, 0.2, 1.0, {"old": 0.2}, (-2.924234, -1.572895)),  # sigmoid(1) = 0.731059
        ("sapo", 0.4, 0.2, -1.0, {"old": 0.2, "negative": 2.0}, (1.761594, 0.839949)),  # sigmoid(2) = 0.880797
        ("opd", 0.2, 0.2, 0.0, {"teacher": 0.4}, (-log(2), -log(2))),
        ("opd", 0.2, 0.2, 1.0, {"teacher": 0.1, "weight": 0.5}, (0.5 * log(2) - 1, 0.5 * log(2) - 1)),
        ("opd", 0.4, 0.2, 0.0, {"teacher": 0.8}, (-2 * log(2) + 0.001 * log(2) ** 2, -1.998 * log(2))),
        ("opd", 0.3, 0.6, 0.0, {"teacher": 0.1}, (0.001 * log(2) ** 2, -0.002 * log(2))),  # it has fallen by 0.3
        ("opsd", 0.2, 0.2, 0.0, {"teacher": 0.4}, (-log(2), -log(2))),
        ("sft", 0.25, 1.0, 0.0, {}, (log(4), -1.0)),
        ("sft", 0.25, 1.0, 0.0, {"min_reward": 0.6}, (0.0, 0.0)),
        ("judge", 0.2, 0.2, 0.5, {}, (-0.5, -0.5)),
    ],
)
def test_values_and_gradients_are_those_worked_out_by_hand(name, now, sampler, advantage, more, expected):
    assert one_token(name, now, sampler, advantage, **more) == pytest.approx(expected, abs=5e-6)


def test_the_top_entropy_mask_keeps_the_share_of_the_whole_batch_and_all_ties():
    objective, batch = built_in("top_entropy", share=0.1), example(spread=0)
    entropy = torch.zeros_like(batch.entropy)
    entropy[batch.mask] = torch.tensor([3.0, 2, 2, 1, 1 - 1e-6] + [0.5] * 30)  # a tenth of 35 rounds to 4
    objective.run_hook("before_step", replace(batch, entropy=entropy))
    values, _ = objective(replace(batch, entropy=entropy))
    assert objective.state == {"threshold": 1}
    assert values[batch.mask].tolist() == pytest.approx([-1.2] * 5 + [0] * 30)


@pytest.mark.parametrize(("target", "factor"), [(0.1, 1.1), (1.0, 0.9), (0.3, 1 + 0.5 * ((1 - log(2)) / 0.3 - 1))])
def test_the_kl_weight_follows_the_kl(target, factor):
    objective, batch = built_in("adaptive_kl", target=target), example(spread=0)
    batch = replace(batch, ref_logprobs=batch.logprobs + log(2), advantages=0 * batch.advantages)  # k3 is 1 - log 2
    for _ in range(2):
        objective.run_hook("after_step", batch)
    assert objective(batch)[0][0, 0].item() == pytest.approx(0.04 * factor**2 * (1 - log(2)), rel=1e-4)


def test_echo_weighs_tools_and_users_apart():
    batch = environment_example()
    values, _ = built_in("echo", user_weight=0.5).on_environment(replace(batch, logprobs=-2.0 * batch.mask))
    assert values[0].tolist() == pytest.approx([0.2] * 4 + [1, 0, 0])


@pytest.mark.parametrize(
    ("verdict", "ranks"),
    [("1 > 2 is wrong.\nRanking: {b} > {c} > {a}", [-0.75, 1.25, 0.25, -0.75]), ("{a} > {b}", None), ("Good!", None)],
)
async def test_the_judges_ranking_becomes_the_advantage_and_equal_replies_get_one(verdict, ranks):
    group = example_groups()[0]
    for rollout, text in zip(group.rollouts, "abca", strict=True):
        rollout.completion = [{"role": "assistant", "content": text}]

    async def chat(messages):
        lines = [line for line in messages[0]["content"].splitlines() if line.startswith("Reply ")]
        return verdict.format(**{line[-4]: line[6] for line in lines})

    models = Mock(teacher=Mock(chat=chat))
    assert (await judge.rank_group(group, models))["rank"] == (ranks or [0] * 4)
    assert models.warn.called == (ranks is None)


@pytest.mark.parametrize(
    ("hint", "expected"),
    [
        ("demonstration", ["Shown: 42"] * 4),
        ("feedback", ["Shown: Are you sure?", "Shown: Too low.", "Shown: Are you sure?"]),
        ("sibling", ["Shown: It is 40."] * 3),  # only the first rollout has succeeded
    ],
)
async def test_self_distillation_shows_the_policy_each_kind_of_hint(hint, expected):
    group, models = example_groups()[0], Mock(policy=AsyncMock())
    group.rollouts[1].feedback = "Too low."
    await opsd.ask_self(group, models, hint, template="Shown: {hint}")
    assert [call.args[1] for call in models.policy.logprobs.call_args_list] == expected


def test_each_is_under_fifty_lines_and_the_config_knows_what_it_declares():
    for name in BUILT_IN["loss"]:
        declared = built_in(name).declared
        assert (name in NEED_A_TEACHER, name in HAVE_NO_ADVANTAGE) == (
            declared.needs_teacher,
            declared.advantage == "none",
        )
    assert [name for name in ALGORITHMS if PluginSource.find("loss", name).read().count("\n") >= 50] == []


def test_the_orchestrator_can_load_each_without_torch():
    imports = "; ".join(f"import trainer.algorithms.{name}" for name in ALGORITHMS)
    subprocess.run([sys.executable, "-c", f"{imports}; import sys; assert 'torch' not in sys.modules"], check=True)
