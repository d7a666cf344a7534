from functools import partial
from unittest.mock import Mock

import pytest
import torch

from rl.models.model_info import describe_model
from rl.planning.memory import GAPS, MemoryModel
from rl_checks import reference
from rl_checks.batches import random_trees
from rl_checks.models import build
from rl_checks.training import GRPO, gradient, start_policy
from rl_core.config import Config, Lora
from rl_core.errors import RunError
from rl_core.sizes import Sizes
from support.training import run_out_of_memory
from trainer.memory_warmup import largest_batch, warm_up_memory
from trainer.oom import OomBackoff


def test_a_step_that_runs_out_of_memory_starts_again_and_gives_the_same_gradient(one_rank, tiny, adapter):
    policy, batch, warnings, passes = start_policy(tiny(), adapter()), random_trees(1), [], []
    run_out_of_memory(policy, lambda positions: passes.append(positions) or len(passes) in (2, 4))
    backoff = OomBackoff(policy, 128, 64, warnings.append)
    found, _ = backoff.run(partial(gradient, policy, batch))
    assert reference.relative_error(found, reference.grpo_gradient(reference.load(tiny(), adapter()), batch)) < 1e-4
    assert (backoff.budget, policy.recomputed, len(warnings)) == (64, 1, 2)


def test_the_trial_finds_a_budget_that_fits_and_leaves_no_gradient(one_rank, tiny):
    policy, warnings = start_policy(tiny()), []
    run_out_of_memory(policy, lambda positions: positions > 200)
    backoff = OomBackoff(policy, 512, 64, warnings.append)
    warm_up_memory(policy, [GRPO], Config(model="m", env=[{"id": "e"}], max_seq_len=64), 8, backoff, Mock())
    assert (backoff.budget, len(warnings)) == (128, 2)
    assert all(weight.grad is None for weight in policy.trained().values())


def test_when_nothing_fits_the_error_names_the_cure(one_rank, tiny):
    policy = start_policy(tiny())
    run_out_of_memory(policy, lambda positions: True)
    with pytest.raises(RunError, match="Lower max_seq_len"):
        OomBackoff(policy, 512, 128, print).run(partial(gradient, policy, random_trees(1)))


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_the_plan_counts_what_the_worst_micro_batch_keeps(one_rank, tmp_path, kind):
    folder = build(kind, tmp_path, num_hidden_layers=12)
    policy, kept = start_policy(folder), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        assert gradient(policy, largest_batch(2048, 512, 64, ranks=1), 2048)[1].computed == 2048
    memory = MemoryModel(
        Config(model="m", env=[{"id": "e"}], max_seq_len=512, lora={"r": 4}), describe_model(str(folder), 512), "cpu", 4
    )
    planned = memory.trainer(Sizes(2048), ranks=1)["activations"] / GAPS["cpu"]
    assert planned == pytest.approx(sum(kept.values()), rel=0.15)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older FSDP cannot start a pass again")
@pytest.mark.parametrize("backward", [False, True])
def test_a_full_fine_tune_starts_again_too(backward, one_rank, tiny):
    policy, batch, passes = start_policy(tiny(), lora=Lora(enabled=False)), random_trees(1), []
    run_out_of_memory(policy, lambda positions: passes.append(positions) or len(passes) == 2, backward)
    found, _ = (backoff := OomBackoff(policy, 128, 64, print)).run(partial(gradient, policy, batch))
    assert reference.relative_error(found, reference.grpo_gradient(reference.load(tiny()), batch)) < 1e-4
    assert backoff.budget == 64
