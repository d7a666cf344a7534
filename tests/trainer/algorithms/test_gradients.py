"""Each built-in algorithm and Muon, against plain transformers + PEFT, for any layout, budget and number of ranks."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from rl_checks import reference
from rl_checks.training import start_policy
from rl_core import files
from support import algorithms
from support.algorithms import CASES, MUON, plain, train_step
from support.ranks import run_ranks
from trainer.distributed import local_shard
from trainer.lab.replay import replay
from trainer.optimizers.updater import Updater
from trainer.tokens.record import load_step, save_step
from trainer.weights import checkpoint


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_the_formulas_with_trees_or_padding_and_any_budget(one_rank, tiny, adapter, tmp_path, case):
    policy = start_policy(tiny(), adapter())
    expected, loss = plain(reference.load(tiny(), adapter()), case)
    for budget, paths in [(1, policy.fast_paths), (10_000, policy.fast_paths), (60, [])]:
        policy.use(paths)
        found, metrics, tokens = train_step(policy, case, budget)
        assert reference.relative_error(found, expected) < 1e-4
        assert metrics["loss"] == pytest.approx(loss, rel=1e-4)

    save_step(tokens, tmp_path)
    recorded, objectives = load_step(tmp_path, None), algorithms.objectives_for(case)
    for objective in objectives:
        objective.state = recorded.states[objective.label]
    assert replay(recorded, objectives).loss == pytest.approx(loss, rel=1e-4)


@pytest.fixture(scope="module")
def from_two_ranks(tiny, adapter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks(2, "support.algorithm_ranks", folder, tiny(), adapter())
    return folder


def test_two_ranks_give_the_formulas_gradient_and_the_state_of_one(from_two_ranks, one_rank, tiny, adapter):
    model, policy = reference.load(tiny(), adapter()), start_policy(tiny(), adapter())
    for case in CASES:
        expected, _ = plain(model, case)
        _, of_one_rank, _ = train_step(policy, case, 10_000)
        for label in ("replicated", "sharded"):
            file = from_two_ranks / f"{label}-{case}.safetensors"
            assert reference.relative_error(load_file(file), expected) < 1e-4, (label, case)
            with safe_open(file, "pt") as stored:
                metrics = json.loads(stored.metadata()["metrics"])
            for key in [key for key in of_one_rank if key.startswith(("loss", "state/"))]:
                assert metrics[key] == pytest.approx(of_one_rank[key], rel=1e-4, abs=1e-6), (label, case, key)


def torchs_muon(tiny, adapter):
    """Returns how three updates change the adapter."""
    model = reference.load(tiny(), adapter())
    trained = {name.replace(".default", ""): each for name, each in model.named_parameters() if each.requires_grad}
    before = {name: each.detach().clone() for name, each in trained.items()}
    muon = torch.optim.Muon(trained.values(), 1e-2, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for step in (1, 2, 3):
        for name, each in trained.items():
            each.grad = algorithms.made_up_gradient(name, each.shape, step)
        muon.step()
    return before, change(trained, before)


def change(weights, before):
    return {name: each.detach() - before[name] for name, each in weights.items()}


def test_muons_update_on_one_rank_is_torchs(one_rank, tiny, adapter):
    before, expected = torchs_muon(tiny, adapter)
    policy = start_policy(tiny(), adapter())
    updater = Updater(policy.trained(), MUON)
    for step in (1, 2, 3):
        algorithms.update_with_made_up_gradient(policy, updater, step)
    assert reference.relative_error(change(algorithms.weights_of(policy), before), expected) < 1e-5


def test_muons_update_on_two_ranks_is_torchs_also_after_a_resume_on_two_or_one(from_two_ranks, one_rank, tiny, adapter):
    before, expected = torchs_muon(tiny, adapter)
    assert reference.relative_error(change(load_file(from_two_ranks / "muon-3.safetensors"), before), expected) < 1e-5

    policy = start_policy(tiny(), adapter())
    for name, weights in load_file(from_two_ranks / "muon-2.safetensors").items():
        local_shard(policy.trained()[name]).copy_(weights)
    updater = Updater(policy.trained(), MUON)
    checkpoint.restore(files.partial(from_two_ranks / "saved"), updater)
    algorithms.update_with_made_up_gradient(policy, updater, 3)
    assert reference.relative_error(change(algorithms.weights_of(policy), before), expected) < 1e-5
    assert updater.update_count == 3
