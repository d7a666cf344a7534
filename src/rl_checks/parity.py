"""Compares the trainer and the embedded engine, on the device, with plain transformers and PEFT."""

import torch

from rl_checks import reference
from rl_checks.batches import random_trees
from rl_checks.engine import generate, start_engine
from rl_checks.testbed import CheckResult, Testbed, expect_below
from rl_checks.training import gradient, start_policy
from rl_core.config import Sampling
from rl_core.messages import TrainBatch
from trainer.batching.packing import to_sequences


def gradient_error(testbed: Testbed, kind: str, dtype: torch.dtype) -> CheckResult:
    """Compares a gradient with the plain one in fp32. In 16 bits the limit is set by how far the plain code strays."""
    batch = random_trees(1)
    model, adapter = testbed.tiny_model(kind)

    def plain_gradient(plain_dtype: torch.dtype) -> dict[str, torch.Tensor]:
        plain_model = reference.load(model, adapter, testbed.device, plain_dtype)
        return reference.grpo_gradient(plain_model, batch, temperature=0.7)

    policy = start_policy(model, adapter, testbed.device, dtype, recompute=1)
    actual, _ = gradient(policy, batch, 300, temperature=0.7)
    expected = plain_gradient(torch.float32)
    plain_error = reference.relative_error(plain_gradient(dtype), expected)
    return expect_below(reference.relative_error(actual, expected), limit=max(1e-4, 2 * plain_error))


def engine_error(testbed: Testbed, kind: str) -> CheckResult:
    """Compares the logprobs that the embedded engine reports with the plain model's."""
    model, adapter = testbed.tiny_model(kind)
    engine, served_adapter = start_engine(model, adapter, testbed.device, "float32")
    prompts = [list(range(1, length)) for length in (5, 5, 9, 30)]
    requests = generate(engine, served_adapter, prompts, max_tokens=16)
    actual = torch.cat([torch.tensor(request.logprobs) for request in requests])

    plain_model = reference.load(model, adapter, testbed.device)
    expected = torch.cat(reference.logprobs(plain_model, requests, temperature=0.7)).cpu()
    return expect_below((actual - expected).abs().max().item(), limit=1e-3)


def never_waits_for_gpu(testbed: Testbed) -> CheckResult:
    """Raises if a forward and a backward pass make the CPU wait for the GPU."""
    model, adapter = testbed.tiny_model("olmo3")
    policy = start_policy(model, adapter, testbed.device, testbed.dtype)
    sequences = []
    for rollout in TrainBatch.of(random_trees(1)).groups[0].rollouts:
        sequences += to_sequences(rollout)
    with policy.sharding.passes():
        for mode in ("default", "error"):  # the first pass may compile
            torch.cuda.set_sync_debug_mode(mode)
            try:
                policy(sequences, Sampling(top_p=0.9)).logprobs.sum().backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
    return CheckResult("none", passed=True)
