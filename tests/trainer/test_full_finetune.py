"""Full fine-tuning and sharded loading, against plain transformers."""

import pytest
import torch
from safetensors.torch import load_file

from rl_checks import reference
from rl_checks.training import gradient, objective, start_policy
from rl_core import files
from rl_core.config import Optimizer
from rl_core.model.setup import ModelSetup
from rl_core.run.checkpoints import tensor_files
from support.batches import random_batch
from support.four_ranks import FULL, RATE, SPREADS
from support.ranks import run_ranks
from trainer.model.sharding import ShardingOptions
from trainer.optimizers.updater import Updater
from trainer.weights.writers import ModelWriter


def plain_model(folder):
    model = reference.load(folder)
    for name, weight in model.named_parameters():
        weight.requires_grad_(".gate." not in name)
    return model


def stored(folder):
    return {name: tensor for path in tensor_files(folder) for name, tensor in load_file(path).items()}


@pytest.mark.parametrize("kind", ["llama", "qwen3.5", "gemma2", "qwen3_moe", "glm4_moe"])
def test_the_gradient_of_every_weight_is_the_references(one_rank, tiny, kind, monkeypatch):
    monkeypatch.setattr("trainer.model.logprobs.CHUNK_LOGITS", {"cpu": 258 * 7})
    policy, batch = start_policy(tiny(kind), lora=FULL, recompute=1), random_batch(0)
    expected = reference.grpo_gradient(plain_model(tiny(kind)), batch, temperature=0.7)
    for budget in (60, 10_000):
        assert reference.relative_error(gradient(policy, batch, budget, temperature=0.7)[0], expected) < 2e-4


def test_the_kl_penalty_is_from_the_base_after_the_weights_have_moved(one_rank, tiny):
    policy, batch = start_policy(tiny(), lora=FULL), random_batch(0)
    with torch.no_grad():
        for weight in policy.trained().values():
            weight.mul_(1.05)
    tokens = gradient(policy, batch, 60, objective(kl_weight=0.1))[1]
    turns = [turn for group in batch.groups for rollout in group.rollouts for turn in rollout.turns]
    base = torch.cat(reference.logprobs(reference.load(tiny()), turns))
    assert (
        (tokens.per_token["ref_logprobs"] - base).abs().max()
        < 1e-4
        < 0.1
        < (tokens.per_token["old_logprobs"] - base).abs().max()
    )


def test_an_entropy_bonus_reaches_the_head(one_rank, tiny):
    policy, batch, model = start_policy(tiny("qwen3"), lora=FULL), random_batch(0), reference.load(tiny("qwen3"))
    found = gradient(policy, batch, 60, objective(lambda batch: 0 * batch.logprobs, entropy_weight=1.0))[0]
    entropies = []
    for turn in (turn for group in batch.groups for rollout in group.rollouts for turn in rollout.turns):
        logits = model(torch.tensor([turn.prompt_ids + turn.sampled_ids])).logits[0, len(turn.prompt_ids) - 1 : -1]
        entropies.append(torch.distributions.Categorical(logits=logits).entropy())
    (-torch.cat(entropies).mean()).backward()
    assert reference.relative_error(found, {name: each.grad for name, each in model.named_parameters()}) < 1e-4


def test_in_bf16_the_master_weights_keep_an_update_that_bf16_would_round_away(one_rank, tiny):
    policy = start_policy(tiny(), lora=FULL, dtype=torch.bfloat16)
    before = {name: each.full_tensor().clone() for name, each in policy.trained().items()}
    found = gradient(policy, batch := random_batch(0), 60)[0]
    assert reference.relative_error(found, reference.grpo_gradient(plain_model(tiny()), batch)) < 0.3
    Updater(policy.trained(), Optimizer()).update(1e-6)
    moved = (policy.trained()["model.norm.weight"].full_tensor() - before["model.norm.weight"]).abs()
    assert moved.median().item() == pytest.approx(1e-6, rel=0.1)


@pytest.mark.parametrize("kind", ["llama", "glm4_moe"])
def test_a_sharded_base_starts_with_the_adapter_of_a_whole_one(one_rank, tiny, kind):
    whole, sharded = (start_policy(tiny(kind), shards=each) for each in (None, ShardingOptions()))
    assert all(
        torch.equal(each.full_tensor(), sharded.trained()[name].full_tensor()) for name, each in whole.trained().items()
    )


def test_a_saved_model_keeps_its_vision_tower_and_the_bases_names(one_rank, tiny, tmp_path):
    base = tiny("qwen3.5-vl")
    ModelWriter(start_policy(base, lora=FULL), str(base), ModelSetup(), False).stage(tmp_path / "saved", served=False)()
    assert reference.relative_error(stored(files.partial(tmp_path / "saved")), stored(base)) == 0


@pytest.fixture(scope="module")
def from_four_ranks(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks(4, "support.four_ranks", folder, *map(tiny, SPREADS))
    return folder


@pytest.mark.parametrize("kind", SPREADS)
def test_four_ranks_with_copies_or_offload_save_resume_and_end_as_plain_adamw(from_four_ranks, tiny, kind):
    """Five experts leave the last of four ranks with none."""
    model = plain_model(tiny(kind))
    before = {name: each.clone() for name, each in model.state_dict().items()}
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], RATE, weight_decay=0)
    for step in (1, 2):
        reference.grpo_gradient(model, random_batch(step))
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert float((from_four_ranks / f"{kind}.norm").read_text()) == pytest.approx(norm.item(), rel=1e-3)
    ours = reference.load(files.partial(from_four_ranks / f"{kind}-2")).state_dict()
    moves = [
        torch.cat([(each[name] - before[name]).flatten() for name in before]) for each in (ours, model.state_dict())
    ]
    assert (moves[0] - moves[1]).norm() < 0.01 * moves[1].norm()
