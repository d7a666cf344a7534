"""The trainer and the embedded engine on the device, against plain transformers + PEFT."""

import torch

from rl_checks import reference
from rl_checks.batches import random_trees
from rl_checks.bench import Bench, Result, under
from rl_checks.engine import decode, start_engine
from rl_checks.training import gradient, start_policy
from rl_core.config import Sampling
from rl_core.messages import TrainBatch
from trainer.batching.packing import to_sequences


def gradient_error(bench: Bench, kind: str, dtype: torch.dtype) -> Result:
    """Against plain fp32. In 16 bits the limit follows from how far the plain code strays in them."""
    batch, (model, adapter) = random_trees(1), bench.tiny(kind)
    found, _ = gradient(start_policy(model, adapter, bench.device, dtype, recompute=1), batch, 300, temperature=0.7)
    expected, plain = (
        reference.grpo_gradient(reference.load(model, adapter, bench.device, each), batch, temperature=0.7)
        for each in (torch.float32, dtype)
    )
    return under(reference.relative_error(found, expected), max(1e-4, 2 * reference.relative_error(plain, expected)))


def engine_error(bench: Bench, kind: str) -> Result:
    model, adapter = bench.tiny(kind)
    prompts = [list(range(1, length)) for length in (5, 5, 9, 30)]
    requests = decode(*start_engine(model, adapter, bench.device, "float32"), prompts, 16)
    plain = reference.load(model, adapter, bench.device)
    expected = torch.cat(reference.logprobs(plain, requests, temperature=0.7)).cpu()
    found = torch.tensor([logprob for request in requests for logprob in request.logprobs])
    return under((found - expected).abs().max().item(), 1e-3)


def never_waits(bench: Bench) -> Result:
    policy = start_policy(*bench.tiny("olmo3"), bench.device, bench.dtype)
    sequences = [each for rollout in TrainBatch.of(random_trees(1)).groups[0] for each in to_sequences(rollout)]
    with policy.sharding.passes():
        for mode in ("default", "error"):  # the first pass may compile
            torch.cuda.set_sync_debug_mode(mode)
            try:
                policy(sequences, Sampling(top_p=0.9)).logprobs.sum().backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
    return Result("none", True)
