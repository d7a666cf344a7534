"""What can be checked of the CUDA path without a GPU. `tests/rehearsals` has more."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rl_checks import reference
from rl_checks.batches import random_trees
from rl_checks.training import gradient, start_policy
from rl_core.config import Sampling
from rl_core.messages import TrainBatch
from support.rehearsal.flash import flash_attention_on_the_cpu
from trainer.batching.packing import to_sequences
from trainer.model import truncation
from trainer.model.fast_paths import enable_fast_paths


@pytest.mark.parametrize("kind", ["qwen3", "olmo3"])
def test_the_variable_length_layout_gives_the_references_gradient(one_rank, tiny, adapter, kind):
    """Through torch's own operator and its derivative. Only the two kernels are stand-ins."""
    policy, batch = start_policy(tiny(kind), adapter(kind)), random_trees(1)
    expected = reference.grpo_gradient(reference.load(tiny(kind), adapter(kind)), batch)
    with flash_attention_on_the_cpu():
        assert enable_fast_paths(policy, [*policy.fast_paths, "FlashAttention"]) == []
        assert reference.relative_error(gradient(policy, batch, 10_000)[0], expected) < 1e-4


def test_a_pass_never_reads_a_value_back(one_rank, tiny):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags} or (
                function == torch.ops.aten.index.Tensor and all(each.dtype != torch.bool for each in args[1])
            )
            return function(*args, **kwargs or {})

    policy = start_policy(tiny("olmo3"))
    sequences = [
        each for rollout in TrainBatch.of(random_trees(1)).groups[0].rollouts for each in to_sequences(rollout)
    ]
    with policy.sharding.passes(), Watch():
        policy(sequences, Sampling(top_k=5)).logprobs.sum().backward()


@pytest.mark.parametrize("top_p", [0.1, 0.9, 0.999])
def test_bisection_keeps_the_tokens_that_transformers_keeps(top_p):
    logits = torch.randn(50, 300, generator=torch.Generator().manual_seed(0)) * 3
    expected = reference.distribution(logits, top_p=top_p).isfinite()
    assert torch.equal(truncation._nucleus_by_bisection(logits.softmax(-1), top_p), expected)
