"""The trainer's start-up and five steps in bf16, with compiled blocks around the real FlashAttention operator."""

from collections import Counter
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from rl_checks import reference
from rl_checks.batches import random_trees
from rl_checks.training import GRPO, gradient
from rl_core.config import Config, Lora
from support.rehearsal.flash import flash_attention_on_the_cpu
from trainer.memory_warmup import warm_up_memory
from trainer.model.attention import FlashTreeAttention
from trainer.model.fast_paths import enable_fast_paths
from trainer.model.policy import Policy
from trainer.oom import OomBackoff
from trainer.weights.probe import Probe

ON_A_GPU = ["chunked head", "fused adapter", "packing", "FlashAttention", "compilation"]
CONFIG = Config(model="m", env=[{"id": "e"}], max_seq_len=256, lora=Lora(r=4, alpha=8))


class Graphs:
    """A backend for torch.compile that counts the graphs, and how often each runs."""

    def __init__(self, backend):
        self._compile, self.compiled, self.runs = torch._dynamo.lookup_backend(backend), 0, Counter()

    def __call__(self, graph, inputs):
        number, function = self.compiled, self._compile(graph, inputs)
        self.compiled += 1

        def counted(*arguments):
            self.runs[number] += 1
            return function(*arguments)

        return counted


@pytest.fixture
def rehearse(one_rank, tiny, adapter):
    def rehearse(backend, recomputed=0, steps=5):
        policy = Policy(str(tiny("qwen2")), CONFIG.lora, torch.bfloat16, torch.device("cpu"), seed=0)
        policy.load(adapter("qwen2"))
        policy.recompute(recomputed)
        plain, graphs = reference.load(tiny("qwen2"), adapter("qwen2")), Graphs(backend)
        plain_bf16 = reference.load(tiny("qwen2"), adapter("qwen2"), dtype=torch.bfloat16)
        with flash_attention_on_the_cpu(), torch.compiler.set_stance(force_backend=graphs):
            assert enable_fast_paths(policy, ON_A_GPU) == []
            Probe(policy)
            backoff = OomBackoff(policy, 300, CONFIG.max_seq_len, pytest.fail)
            warm_up_memory(policy, [GRPO], CONFIG, CONFIG.sampling.max_tokens, backoff, Mock())
            at_start_up = graphs.compiled
            graphs.runs.clear()
            for batch in map(random_trees, range(steps)):
                exact = reference.grpo_gradient(plain, batch)
                rounding = reference.relative_error(reference.grpo_gradient(plain_bf16, batch), exact)
                assert reference.relative_error(gradient(policy, batch, 300)[0], exact) < 2 * rounding
        assert graphs.compiled == at_start_up > 0, "a step compiled a graph"
        assert len(graphs.runs) == at_start_up, "a graph served only the start-up"

    yield rehearse
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("backend", "recomputed"), [("aot_eager", 1), pytest.param("inductor", 0, marks=pytest.mark.tier(3))]
)
def test_the_start_up_compiles_every_graph_that_training_uses_and_no_other(rehearse, backend, recomputed):
    rehearse(backend, recomputed)


def test_a_graph_that_depends_on_the_length_fails_the_rehearsal(rehearse, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(lambda real, function, **_: real(function), torch.compile))
    with pytest.raises(AssertionError, match=r"a step compiled a graph|a graph served only"):
        rehearse("eager", steps=1)


def test_a_call_that_the_operators_schema_refuses_fails_the_rehearsal(rehearse, monkeypatch):
    def attend(self, query, key, value, scale, window):
        sizes = self._query_starts, self._key_starts, self._most_queries, self._most_keys
        return torch.ops.aten._flash_attention_forward(query, key, value, *sizes, causal=True)[0]

    monkeypatch.setattr(FlashTreeAttention, "attend", attend)
    with torch._dynamo.config.patch(disable=True), pytest.raises(AssertionError, match="FlashAttention"):
        rehearse("eager")
