"""Checks the fast paths against the plain one at start-up, in logprobs and in gradient."""

import logging
import math
import random

import torch
from torch import Tensor

from rl_core.config import Sampling
from rl_torch.layers import takes_trees
from trainer.packing import TokenSequence
from trainer.policy import FastPath, Policy
from trainer.ranks import largest, local

# What rounding explains: the mean difference of logprobs, and the relative error of the gradient.
TOLERANCE = {torch.float32: (1e-3, 1e-2), torch.bfloat16: (0.2, 0.5)}
WITHOUT: dict[FastPath, str] = {
    "chunked head": "Training needs more memory.",
    "fused adapter": "Training is slower.",
    "packing": "Sequences are padded instead, and share nothing.",
    "FlashAttention": "Training is slower.",
    "compilation": "Training is slower. It needs a C compiler.",
}


def enable_fast_paths(policy: Policy, wanted: list[FastPath] | None = None) -> list[str]:
    """Turns on each fast path that agrees with the plain one. Returns a warning for each that should have."""
    wanted = wanted or _candidates(policy)
    sequences, stranger = _forked_sequences(policy)
    plain_logprobs, plain_gradient = _try(policy, sequences)
    most_difference, most_error = TOLERANCE[policy.dtype]

    def agrees(paths: list[FastPath]) -> bool:
        policy.use(paths)
        try:
            logprobs, gradient = _try(policy, sequences)
            # In bf16 the tolerance could hide a leak, but then a changed neighbour would move the others.
            again = logprobs if policy.dtype == torch.float32 else _try(policy, [stranger, *sequences[1:]])[0]
            difference = (logprobs - plain_logprobs).abs().mean().item()
            error, leak = gradient.sub_(plain_gradient).norm().item(), (again - logprobs)[len(stranger.sampled) :]
            leaks = leak.abs().max().item() > 1e-4
        except Exception:
            if policy.sharding.in_lockstep:
                raise
            logging.exception("%s failed", " with ".join(paths))
            difference, error, leaks = math.inf, math.inf, True
        logging.info("%s: logprobs differ by %.2g, the gradient by %.2g", ", ".join(paths), difference, error)
        size = largest(plain_gradient.norm().item())
        return not largest(leaks or not (difference <= most_difference and error <= most_error * size))

    if agrees(wanted):
        return []
    good: list[FastPath] = []
    for path in wanted:
        good += [path] * agrees([*good, path])
    policy.use(good)
    return [
        f'the fast path "{path}" fails, or disagrees with the plain model, and is off. {WITHOUT[path]}'
        for path in wanted
        if path not in good
    ]


def _candidates(policy: Policy) -> list[FastPath]:
    paths: list[FastPath] = ["chunked head"] if policy.whole else ["chunked head", "fused adapter"]
    if takes_trees(policy.model):
        paths.append("packing")
        if policy.device.type == "cuda" and policy.dtype == torch.bfloat16:
            paths += ["FlashAttention", "compilation"]
    return paths


def _try(policy: Policy, sequences: list[TokenSequence]) -> tuple[Tensor, Tensor]:
    """Logprobs, and this rank's shard of their sum's gradient."""
    with policy.sharding.passes():
        failure = None
        try:
            logprobs = policy(sequences, Sampling())[0]
            logprobs.sum().backward()
        except Exception as error:
            if policy.sharding.in_lockstep:
                raise
            failure = error
        if largest(failure is not None):  # before the others wait for this rank's gradient
            raise failure or RuntimeError("the pass failed on another rank")
    gradient = torch.cat(
        [local(weight.grad).flatten() for weight in policy.trained().values() if weight.grad is not None]
    )
    policy.zero_grad()
    return logprobs.detach(), gradient


def _forked_sequences(policy: Policy) -> tuple[list[TokenSequence], TokenSequence]:
    """A short sequence, then two that fork; and another to stand in for the first, at the same place in a tree."""
    trunk = [2, *random_ids(policy, 6, seed=0)]
    starts = [[1], trunk, trunk, [0]]
    rows = [start + random_ids(policy, 6, seed) for seed, start in enumerate(starts, 1)]
    *sequences, stranger = (TokenSequence(row, list(range(1, len(row)))) for row in rows)
    return sequences, stranger


def random_ids(policy: Policy, count: int, seed: int) -> list[int]:
    vocabulary = range(policy.model.config.get_text_config().vocab_size // 2)  # special tokens come last
    return random.Random(seed).choices(vocabulary, k=count)
