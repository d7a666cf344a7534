import json
from itertools import product

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from rl_checks import reference
from rl_checks.batches import random_trees
from rl_checks.training import GRPO, gradient, objective, start_policy
from rl_core.config import Lora, Sampling
from rl_core.messages import TrainBatch
from support.batches import random_batch
from support.objectives import SETTINGS
from support.objectives import plain as plain_objective
from support.ranks import run_ranks
from support.training import batch_named
from trainer.gradient import accumulate_gradient
from trainer.losses.builtin import grpo
from trainer.tokens.batch import TokenBatch

KINDS = ["llama", "qwen3", "qwen3.5", "olmo3"]
BUDGETS = [1, 60, 10_000]
TREE_KINDS = ["llama", "qwen3", "olmo3"]  # the last has a sliding window
CASES = [*product(["mixed"], BUDGETS), ("one rollout", 60), *product([f"trees {n}" for n in range(4)], [100, 10_000])]
SHORT = [("short of memory", 10_000), ("short of memory in the backward pass", 10_000)]  # on one rank of the two
TWO_RANKS = dict.fromkeys(KINDS, CASES) | dict.fromkeys(["qwen3", "llama, sharded"], SHORT + CASES)
OBJECTIVES = {label: [*product(SETTINGS, [40, 10_000])] for label in ("llama", "llama, sharded")}


@pytest.mark.parametrize("kind", [*KINDS, "gemma2"])
def test_the_gradient_is_the_padded_references_for_any_budget(one_rank, tiny, adapter, kind):
    policy, plain = start_policy(tiny(kind), adapter(kind)), reference.load(tiny(kind), adapter(kind))
    assert policy.layout == ("tree" if kind in TREE_KINDS else "padded")
    for seed in range(3):
        batch = random_batch(seed)
        expected = reference.grpo_gradient(plain, batch, temperature=0.7)
        for budget in BUDGETS:
            assert reference.relative_error(gradient(policy, batch, budget, temperature=0.7)[0], expected) < 1e-4


@pytest.mark.parametrize("kind", TREE_KINDS)
def test_a_random_tree_gives_the_flat_gradient_and_computes_each_prefix_once(one_rank, tiny, adapter, kind):
    policy, plain = start_policy(tiny(kind), adapter(kind)), reference.load(tiny(kind), adapter(kind))
    for seed in range(12):
        batch, found = random_trees(seed), {}
        for policy.share_prefixes, budget in product([False, True], [100, 10_000]):
            found[policy.layout, budget], tokens = gradient(policy, batch, budget)
        for expected in (reference.grpo_gradient(plain, batch), found["flat", 10_000]):
            assert max(reference.relative_error(each, expected) for each in found.values()) < 1e-4
        turns = [turn for group in batch.groups for rollout in group.rollouts for turn in rollout.turns]
        rows = [tuple(turn.prompt_ids + turn.sampled_ids) for turn in turns]
        assert tokens.computed == len({row[:end] for row in rows for end in range(1, len(row))})


@pytest.fixture(scope="module")
def from_two_ranks(tiny, adapter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    cases = {}
    for label, own in TWO_RANKS.items():
        kind, _, sharded = label.partition(", ")
        cases[label] = [str(tiny(kind)), str(adapter(kind)), bool(sharded), own + OBJECTIVES.get(label, [])]
    (folder / "cases.json").write_text(json.dumps(cases))
    run_ranks(2, "support.training", folder)
    return folder


@pytest.mark.parametrize("label", TWO_RANKS)
def test_two_ranks_give_the_references_gradient(from_two_ranks, tiny, adapter, label):
    kind = label.partition(", ")[0]
    plain = reference.load(tiny(kind), adapter(kind))
    for name, budget in TWO_RANKS[label]:
        expected = reference.grpo_gradient(plain, batch_named(name), temperature=0.7)
        found = load_file(from_two_ranks / f"{label}-{name}-{budget}.safetensors")
        assert reference.relative_error(found, expected) < 1e-4, (name, budget)


@pytest.mark.parametrize("name", SETTINGS)
def test_two_ranks_average_the_loss_and_its_metrics_as_one_would(from_two_ranks, tiny, adapter, name):
    expected, metrics = plain_objective(reference.load(tiny(), adapter("llama")), batch_named(name), **SETTINGS[name])
    for label, budget in product(OBJECTIVES, [40, 10_000]):
        file = from_two_ranks / f"{label}-{name}-{budget}.safetensors"
        assert reference.relative_error(load_file(file), expected) < 1e-4
        with safe_open(file, "pt") as stored:
            found = json.loads(stored.metadata()["metrics"])
        assert {key: found[key] for key in metrics} == pytest.approx(metrics, rel=1e-4, abs=1e-5)


def test_recomputing_blocks_leaves_the_gradient_as_it_is(one_rank, tiny, adapter):
    policy, batch = start_policy(tiny(), adapter(), recompute=1), random_batch(0)
    expected = reference.grpo_gradient(reference.load(tiny(), adapter()), batch)
    assert reference.relative_error(gradient(policy, batch, 60)[0], expected) < 1e-4


def test_bfloat16_keeps_the_adapter_and_logprobs_in_fp32_and_the_gradient_close(one_rank, tiny, adapter):
    policy, batch = start_policy(tiny(), adapter(), dtype=torch.bfloat16, recompute=1), random_batch(0)
    found, tokens = gradient(policy, batch, 60)
    assert {each.dtype for each in [*found.values(), *policy.trained().values()]} == {torch.float32}
    assert tokens.per_token["old_logprobs"].dtype == torch.float32
    assert reference.relative_error(found, reference.grpo_gradient(reference.load(tiny(), adapter()), batch)) < 0.2


def test_a_flat_group_is_not_computed(one_rank, tiny):
    policy, batch = start_policy(tiny()), random_batch(0)
    batch.groups = [batch.groups[1]]
    batch = TrainBatch.of(batch)
    tokens = TokenBatch.of(batch)
    accumulate_gradient(policy, batch, tokens, [GRPO], Sampling(), 60)
    assert all(parameter.grad is None for parameter in policy.trained().values())
    assert tokens.metrics() == dict.fromkeys(["entropy", "mismatch_kl", "mismatch_median"]) | {
        "loss": 0,
        "tokens/computed": 0,
        "tokens/trained": 0,
    }


def test_skipping_flat_groups_gives_the_result_of_running_them(one_rank, tiny, adapter):
    policy, batch = start_policy(tiny(), adapter()), random_batch(0)
    (skipped, few), (run, many) = (gradient(policy, batch, 60, loss) for loss in (GRPO, objective(lambda b: grpo(b))))
    assert reference.relative_error(skipped, run) < 1e-5
    assert few.loss == pytest.approx(many.loss)
    assert few.computed < many.computed


def test_packing_computes_no_padding(one_rank, tiny):
    batch = random_batch(0, groups=1)
    for rollout in batch.groups[0].rollouts:
        del rollout.turns[1:]
    lengths = [len(each.turns[0].prompt_ids) + each.sampled_tokens - 1 for each in batch.groups[0].rollouts]
    policy = start_policy(tiny())
    policy.share_prefixes = False
    assert gradient(policy, batch, 10_000)[1].computed == sum(lengths)


def test_lora_dropout_moves_the_ratio_off_one(one_rank, tiny, adapter):
    batch, plain = random_batch(0, groups=1), reference.load(tiny(), adapter())
    turns = [turn for rollout in batch.groups[0].rollouts for turn in rollout.turns]
    for turn, exact in zip(turns, reference.logprobs(plain, turns), strict=True):
        turn.logprobs = exact.tolist()
    policy = start_policy(tiny(), adapter(), lora=Lora(r=4, alpha=8, dropout=0.2))
    assert gradient(policy, batch, 60)[1].metrics()["mismatch_kl"] < 1e-8
    policy.set_dropout(True)
    assert gradient(policy, batch, 60)[1].metrics()["mismatch_kl"] > 1e-3


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("slow", [False, True])
def test_both_matmul_libraries_give_the_references_gradient(one_rank, tiny, adapter, monkeypatch, slow):
    monkeypatch.setattr("rl_torch.matmul.MKL_IS_SLOW", slow)
    expected = reference.grpo_gradient(reference.load(tiny(), adapter()), batch := random_batch(0))
    assert reference.relative_error(gradient(start_policy(tiny(), adapter()), batch, 60)[0], expected) < 1e-4
