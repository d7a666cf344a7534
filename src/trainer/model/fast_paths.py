"""Checks the fast paths against the plain one at start-up, in logprobs and in gradient.

A fixed tolerance that is wide enough for every model in bf16 would pass a halved gradient. So the tolerance is
measured: it follows from how far the plain path moves when it only rounds differently.
"""

import logging
import re
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.config import Sampling
from rl_core.errors import InputError
from rl_torch.layers import takes_trees
from rl_torch.precision import SIXTEEN_BITS, other_rounding
from trainer.batching.packing import TokenSequence
from trainer.distributed import local_shard, on_any_rank
from trainer.model.perturb import perturbed, random_ids
from trainer.model.policy import Policy
from trainer.model.tuning import FastPath

# A difference passes if it is at most this floor plus so many times the measured noise.
LOGPROB_FLOOR = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 2e-2}
GRADIENT_FLOOR = {torch.float32: 1e-2, torch.float16: 3e-2, torch.bfloat16: 1e-1}
NOISE_FACTOR = 2
MAX_LENGTH_ERROR = 0.25  # of the whole gradient. Noise points elsewhere, so it hardly changes the length
MAX_LEAK = 1e-4  # by which a logprob moves when tokens change that it must not see
COST_WITHOUT: dict[FastPath, str] = {
    "chunked head": "Training needs more memory.",
    "fused adapter": "Training is slower.",
    "packing": "Sequences are padded instead, and share nothing.",
    "FlashAttention": "Training is slower.",
    "compilation": "Training is slower. It needs a C compiler.",
}


@dataclass
class _Pass:
    logprobs: Tensor
    gradients: dict[str, Tensor]  # this rank's shards, by the kind of weight, such as every block's q_proj.lora_A


@dataclass
class _Deviation:
    """Says how far a pass is from the plain one."""

    logprobs: float  # the mean absolute difference
    gradients: Tensor  # the relative error, for each kind of weight
    length: float  # of the gradient along the plain one, as a share of that


NO_NOISE = _Deviation(logprobs=0, gradients=torch.zeros(()), length=1)


def enable_fast_paths(policy: Policy, wanted: list[FastPath] | None = None) -> list[str]:
    """Turns on each fast path that agrees with the plain one. Returns a warning for each that should have."""
    wanted = wanted or _candidates(policy)
    tuning = policy.tuning
    # A new adapter is zero, which would hide its term and half of its gradient.
    with perturbed(policy, tuning.noise_scale) if tuning.starts_at_zero else nullcontext():
        comparison = _Comparison(policy)
        if comparison.agrees(wanted):
            return []
        good: list[FastPath] = []
        for path in wanted:
            if comparison.agrees([*good, path]):
                good.append(path)
    policy.use(good)
    return [
        f'the fast path "{path}" fails, or disagrees with the plain model, and is off. {COST_WITHOUT[path]}'
        for path in wanted
        if path not in good
    ]


def _candidates(policy: Policy) -> list[FastPath]:
    paths = list(policy.tuning.fast_paths)
    if takes_trees(policy.model):
        paths.append("packing")
        if policy.device.type == "cuda" and policy.dtype in SIXTEEN_BITS:
            if torch.cuda.get_device_capability(policy.device) >= (8, 0):
                paths.append("FlashAttention")
            paths.append("compilation")
    return paths


class _Comparison:
    """Holds the plain path's result on a few sequences, and the noise in it."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._sequences = _forked_sequences(policy, seed=0)
        self._altered = _forked_sequences(policy, seed=10)
        policy.use(())
        self._plain = _run(policy, self._sequences)
        if policy.dtype == torch.float16 and on_any_rank(not self._plain.logprobs.isfinite().all().item()):
            raise InputError('this model overflows in float16. Set dtype = "float32", or "bfloat16" on a newer GPU.')

    def agrees(self, paths: list[FastPath]) -> bool:
        self._policy.use(paths)
        try:
            fast = _run(self._policy, self._sequences)
            logprobs = fast.logprobs
            deviation = _deviation(fast, self._plain)
            del fast  # with all weights, its gradient is as large as the model
            leak = self._leak(logprobs)
        except Exception:
            if self._policy.sharding.in_lockstep:
                raise
            logging.exception("%s failed", " with ".join(paths))
            return False
        logging.info("%s: %s, leak %.2g", ", ".join(paths), deviation, leak)
        if on_any_rank(not leak <= MAX_LEAK):
            return False
        # In fp32 the floor is nearly always enough, which spares the pass that measures the noise.
        return self._is_rounding(deviation, NO_NOISE) or self._is_rounding(deviation, self._noise)

    @cached_property
    def _noise(self) -> _Deviation:
        policy = self._policy
        paths = policy.fast_paths
        policy.use(())
        with other_rounding(policy.model):
            noise = _deviation(_run(policy, self._sequences), self._plain)
        policy.use(paths)
        logging.info("rounding alone: %s", noise)
        return noise

    def _is_rounding(self, deviation: _Deviation, noise: _Deviation) -> bool:
        """Every rank must call it, and gets the same answer."""
        dtype = self._policy.dtype
        is_rounding_here = (
            deviation.logprobs <= LOGPROB_FLOOR[dtype] + NOISE_FACTOR * noise.logprobs
            and bool((deviation.gradients <= GRADIENT_FLOOR[dtype] + NOISE_FACTOR * noise.gradients).all())
            and abs(deviation.length - 1) <= MAX_LENGTH_ERROR
        )
        return not on_any_rank(not is_rounding_here)

    def _leak(self, logprobs: Tensor) -> float:
        """With the right mask, a token sees no later token and no other sequence. That holds exactly, in any dtype."""
        has_same_past = []
        for original, altered in zip(self._sequences, self._altered, strict=True):
            for position in original.sampled:
                has_same_past.append(original.ids[: position + 1] == altered.ids[: position + 1])
        moved = _run(self._policy, self._altered).logprobs - logprobs
        return moved.cpu()[torch.tensor(has_same_past)].abs().max().item()


def _deviation(fast: _Pass, plain: _Pass) -> _Deviation:
    sums = []
    for kind, expected in plain.gradients.items():
        gradient = fast.gradients[kind]
        squared_error = (gradient - expected).square().sum()
        sums.append(torch.stack([squared_error, gradient @ expected, expected @ expected]))
    totals = torch.stack(sums).cpu()
    dist.all_reduce(totals)
    squared_errors, dot_products, squared_norms = totals.unbind(1)
    return _Deviation(
        logprobs=(fast.logprobs - plain.logprobs).abs().mean().item(),
        gradients=(squared_errors / squared_norms.clamp(min=1e-30)).sqrt(),
        length=(dot_products.sum() / squared_norms.sum()).item(),
    )


def _run(policy: Policy, sequences: list[TokenSequence]) -> _Pass:
    """Returns the logprobs, and the gradient of their sum."""

    def backward(scale: float) -> Tensor:
        with policy.sharding.passes():
            failure = None
            try:
                logprobs = policy(sequences, Sampling()).logprobs
                (logprobs.sum() * scale).backward()
            except Exception as error:
                if policy.sharding.in_lockstep:
                    raise
                failure = error
            if on_any_rank(failure is not None):  # before the others wait for this rank's gradient
                raise failure or RuntimeError("the pass failed on another rank")
        return logprobs.detach()

    logprobs = policy.loss_scaler.run(backward, token_weight=1)
    by_kind = defaultdict(list)
    for name, weight in policy.trained().items():
        if weight.grad is not None:
            kind = re.sub(r"\.\d+\.", ".", name) if weight.ndim > 1 else "biases and norms"
            by_kind[kind].append(local_shard(weight.grad).flatten())
    policy.zero_grad()
    # Each list is dropped once it is joined, so that the gradient is never held twice.
    return _Pass(logprobs, {kind: torch.cat(by_kind.pop(kind)) for kind in list(by_kind)})


def _forked_sequences(policy: Policy, seed: int) -> list[TokenSequence]:
    """Makes a short sequence and two that fork. The seed changes the ends of the first two, not the tree's shape."""
    trunk = [2, *random_ids(policy, 6, seed=0)]
    rows = [
        [1, *random_ids(policy, 6, seed + 1)],
        [*trunk, 3, 5, *random_ids(policy, 4, seed + 2)],
        [*trunk, 4, *random_ids(policy, 5, seed=3)],
    ]
    return [TokenSequence(row, list(range(1, len(row)))) for row in rows]
