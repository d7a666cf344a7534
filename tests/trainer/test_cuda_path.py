"""What can be checked of the CUDA path without a GPU. `scripts/gpu_check` runs the path itself."""

from itertools import pairwise

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode

from rl_checks import reference
from rl_checks.batches import random_trees
from rl_checks.training import gradient, start_policy
from rl_core.config import Sampling
from trainer import logprobs
from trainer.attention import Varlen
from trainer.checks import enable_fast_paths
from trainer.packing import to_sequences
from trainer.tree import build_tree


def flash_attention(q, k, v, q_starts, k_starts, q_longest, k_longest, dropout, causal, debug, scale, **window):
    """As FlashAttention documents it: the causal mask and the window are aligned with the last key."""
    outputs = []
    for (a, b), (c, d) in zip(pairwise(q_starts.tolist()), pairwise(k_starts.tolist()), strict=True):
        assert b - a <= q_longest
        assert d - c <= k_longest
        mask = causal_lower_right(b - a, d - c)._materialize().triu(d - c - (b - a) - window.get("window_size_left", d))
        parts = (part.transpose(0, 1) for part in (q[a:b], k[c:d], v[c:d]))
        outputs.append(torch.nn.functional.scaled_dot_product_attention(*parts, mask, scale=scale, enable_gqa=True))
    return (torch.cat(outputs, 1).transpose(0, 1),)


@pytest.mark.parametrize("kind", ["qwen3", "olmo3"])
def test_the_variable_length_layout_gives_the_references_gradient(one_rank, tiny, adapter, kind, monkeypatch):
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_attention)
    policy, batch = start_policy(tiny(kind), adapter(kind)), random_trees(1)
    assert enable_fast_paths(policy, [*policy.fast_paths, "FlashAttention"]) == []
    expected = reference.grpo_gradient(reference.load(tiny(kind), adapter(kind)), batch)
    assert reference.relative_error(gradient(policy, batch, 10_000)[0], expected) < 1e-4


def test_torch_accepts_the_call_of_flash_attention():
    query, key = (torch.empty(count, heads, 64, device="meta") for count, heads in ((4, 4), (6, 2)))
    tree = Varlen(build_tree([[1, 2, 3], [1, 2, 4]]), torch.device("cpu"))
    assert tree.attend(query, key, key, 0.125, window=2).shape == query.shape


def test_compiled_blocks_give_the_same_gradient_and_are_not_compiled_for_each_length(one_rank, tiny, adapter):
    policy, plain = (
        start_policy(tiny("qwen3"), adapter("qwen3"), recompute=1),
        reference.load(tiny("qwen3"), adapter("qwen3")),
    )
    with torch.compiler.set_stance(force_backend="aot_eager"):  # traced as on a GPU, but with no C compiler
        assert enable_fast_paths(policy, [*policy.fast_paths, "compilation"]) == []
        graphs = counters["stats"]["unique_graphs"]
        for batch in map(random_trees, range(4)):
            assert (
                reference.relative_error(gradient(policy, batch, 300)[0], reference.grpo_gradient(plain, batch)) < 1e-4
            )
    assert 0 < graphs == counters["stats"]["unique_graphs"]


def test_a_pass_never_reads_a_value_back(one_rank, tiny):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags} or (
                function == torch.ops.aten.index.Tensor and all(each.dtype != torch.bool for each in args[1])
            )
            return function(*args, **kwargs or {})

    policy = start_policy(tiny("olmo3"))
    sequences = [each for rollout in random_trees(1).groups[0].rollouts for each in to_sequences(rollout.turns)]
    with policy.sharding.passes(), Watch():
        policy(sequences, Sampling(top_k=5))[0].sum().backward()


@pytest.mark.parametrize("top_p", [0.1, 0.9, 0.999])
def test_bisection_keeps_the_tokens_that_transformers_keeps(top_p):
    logits = torch.randn(50, 300, generator=torch.Generator().manual_seed(0)) * 3
    expected = reference.distribution(logits, top_p=top_p).isfinite()
    assert torch.equal(logprobs._nucleus_by_bisection(logits.softmax(-1), top_p), expected)
