import pytest

from rl_checks import reference
from rl_checks.training import GRPO, gradient, gradient_of, objective, start_policy
from rl_core.config import Sampling
from rl_core.messages import TrainBatch
from support.batches import random_batch
from support.objectives import SETTINGS, plain, reinforce
from trainer.gradient import accumulate_gradient


@pytest.mark.parametrize(("kind", "name"), [*(("llama", name) for name in SETTINGS), ("gemma2", "penalties")])
def test_gradient_and_metrics_are_the_plain_ones_for_any_budget(one_rank, tiny, adapter, kind, name):
    policy, batch = start_policy(tiny(kind), adapter(kind), recompute=1), random_batch(3)
    del batch.groups[0].rollouts[0]
    expected, metrics = plain(reference.load(tiny(kind), adapter(kind)), batch, **SETTINGS[name])
    for budget, paths in [(1, policy.fast_paths), (60, policy.fast_paths), (10_000, policy.fast_paths), (60, [])]:
        policy.use(paths)
        found, tokens = gradient(policy, batch, budget, objective(reinforce, **SETTINGS[name]), temperature=0.7)
        assert reference.relative_error(found, expected) < 1e-4
        assert {key: tokens.metrics()[key] for key in metrics} == pytest.approx(metrics, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("name", ["kl_weight", "entropy_weight"])
def test_a_penalty_reaches_flat_groups(one_rank, tiny, adapter, name):
    batch = random_batch(0)
    batch.groups = [batch.groups[1]]
    found, _ = gradient(start_policy(tiny(), adapter()), batch, 60, objective(**{name: 0.1}))
    assert all(each.any() for each in found.values())


def test_a_later_update_is_clipped_against_the_logprobs_before_the_first(one_rank, tiny, adapter):
    batch, models = random_batch(0), [reference.load(tiny(), each) for each in (None, adapter())]
    _, tokens = gradient(start_policy(tiny()), batch, 60)
    loss, moved = tokens.loss, start_policy(tiny(), adapter())
    accumulate_gradient(moved, TrainBatch.of(batch), tokens, [GRPO], Sampling(), 60)

    turns = [(turn, rollout) for group in batch.groups for rollout in group.rollouts for turn in rollout.turns]
    old, new = (reference.logprobs(model, [turn for turn, _ in turns]) for model in models)
    total = 0
    for (turn, rollout), before, now in zip(turns, old, new, strict=True):
        ratio, weight = (now - before.detach()).exp(), (before.detach() - now.new(turn.logprobs)).exp().clamp(max=2)
        total -= (weight * (ratio * rollout.advantage).minimum(ratio.clamp(0.8, 1.2) * rollout.advantage)).sum()
    (total / sum(map(len, new))).backward()
    expected = {
        name.replace(".default", ""): each.grad for name, each in models[1].named_parameters() if "lora_" in name
    }
    assert reference.relative_error(gradient_of(moved), expected) < 1e-4
    assert tokens.loss == loss
    assert tokens.metrics()["loss/clipped"] > 0
