import json
import os
import subprocess
import sys
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

from rl_core.config import Lora, Sampling
from support import reference
from support.batches import random_batch
from support.training import batch_named, gradient, start_policy
from trainer import losses
from trainer.gradient import accumulate_gradient

KINDS = ["llama", "qwen3", "qwen3.5", "olmo3"]
BUDGETS = [1, 60, 10_000]
TWO_RANK_CASES = [*product(["mixed"], BUDGETS), ("one rollout", 60)]


@pytest.mark.parametrize("kind", [*KINDS, "gemma2"])
def test_the_gradient_is_the_padded_references_for_any_budget(one_rank, tiny, adapter, kind):
    policy, plain = start_policy(tiny(kind), adapter(kind)), reference.load(tiny(kind), adapter(kind))
    assert policy.chunked
    assert policy.packed == (kind not in ("qwen3.5", "gemma2"))
    for seed in range(3):
        batch = random_batch(seed)
        expected = reference.grpo_gradient(plain, batch, temperature=0.7)
        for budget in BUDGETS:
            assert reference.relative_error(gradient(policy, batch, budget, temperature=0.7)[0], expected) < 1e-4


@pytest.fixture(scope="module")
def from_two_ranks(tiny, adapter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    cases = {kind: [str(tiny(kind)), str(adapter(kind)), TWO_RANK_CASES] for kind in KINDS}
    (folder / "cases.json").write_text(json.dumps(cases))
    shared = os.environ | {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", "support.training", folder]
    processes = [subprocess.Popen(command, env=shared | {"RANK": str(rank)}) for rank in range(2)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return folder


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "budget"), TWO_RANK_CASES)
def test_two_ranks_give_the_references_gradient(from_two_ranks, tiny, adapter, kind, name, budget):
    expected = reference.grpo_gradient(reference.load(tiny(kind), adapter(kind)), batch_named(name), temperature=0.7)
    found = load_file(from_two_ranks / f"{kind}-{name}-{budget}.safetensors")
    assert reference.relative_error(found, expected) < 1e-4


def test_recomputing_blocks_leaves_the_gradient_as_it_is(one_rank, tiny, adapter):
    policy, batch = start_policy(tiny(), adapter(), recompute=True), random_batch(0)
    expected = reference.grpo_gradient(reference.load(tiny(), adapter()), batch)
    assert reference.relative_error(gradient(policy, batch, 60)[0], expected) < 1e-4


def test_bfloat16_keeps_the_adapter_and_logprobs_in_fp32_and_the_gradient_close(one_rank, tiny, adapter):
    policy, batch = start_policy(tiny(), adapter(), dtype=torch.bfloat16, recompute=True), random_batch(0)
    found, tokens = gradient(policy, batch, 60)
    assert {each.dtype for each in [*found.values(), *policy.adapter().values()]} == {torch.float32}
    assert tokens.per_token["old_logprobs"].dtype == torch.float32
    assert reference.relative_error(found, reference.grpo_gradient(reference.load(tiny(), adapter()), batch)) < 0.2


def test_a_flat_group_is_not_computed(one_rank, tiny):
    policy, batch = start_policy(tiny()), random_batch(0)
    batch.groups = [batch.groups[1]]
    tokens = accumulate_gradient(policy, batch, losses.grpo, Sampling(), 60)
    assert all(parameter.grad is None for parameter in policy.adapter().values())
    assert tokens.metrics() == dict.fromkeys(["entropy", "mismatch_kl", "mismatch_median"]) | {
        "loss": 0,
        "tokens/computed": 0,
    }


def test_packing_computes_no_padding(one_rank, tiny):
    batch = random_batch(0, groups=1)
    for rollout in batch.groups[0].rollouts:
        del rollout.turns[1:]
    lengths = [len(each.turns[0].prompt_ids) + each.sampled_tokens - 1 for each in batch.groups[0].rollouts]
    assert gradient(start_policy(tiny()), batch, 10_000)[1].computed == sum(lengths)


def test_lora_dropout_moves_the_ratio_off_one(one_rank, tiny, adapter):
    batch, plain = random_batch(0, groups=1), reference.load(tiny(), adapter())
    turns = [turn for rollout in batch.groups[0].rollouts for turn in rollout.turns]
    for turn, exact in zip(turns, reference.logprobs(plain, turns), strict=True):
        turn.logprobs = exact.tolist()
    policy = start_policy(tiny(), adapter(), lora=Lora(r=4, alpha=8, dropout=0.2))
    assert gradient(policy, batch, 60)[1].metrics()["mismatch_kl"] < 1e-8
    policy.enable_dropout()
    assert gradient(policy, batch, 60)[1].metrics()["mismatch_kl"] > 1e-3
