"""Keeps a step within memory: when it runs out, the step starts again with smaller micro-batches."""

import gc
import math
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from rl_core.errors import RunError
from trainer.distributed import on_any_rank
from trainer.model.policy import Policy
from trainer.model.sharding import FailedOnAnotherRank

Result = TypeVar("Result")
SMALLEST_BUDGET = 64


class _OutOfMemory(Exception):
    """Every rank raises this when one of them has run out of memory."""


class OomBackoff:
    """Retries work that runs out of memory, and asks less of it each time. Later steps keep the smaller sizes."""

    def __init__(self, policy: Policy, budget: int, max_seq_len: int, warn: Callable[[str], None]) -> None:
        self.budget = budget  # the most tokens that a micro-batch may have
        self._policy = policy
        self._max_seq_len = max_seq_len
        self._warn = warn

    def run(self, work: Callable[[int], Result]) -> Result:
        """Calls `work` with the budget, until it fits."""
        while True:
            try:
                return work(self.budget)
            except _OutOfMemory:
                self._back_off()
            self._policy.forget_failed_pass()
            gc.collect()
            torch.cuda.empty_cache()

    def _back_off(self) -> None:
        policy = self._policy
        blocks = len(policy.blocks)
        if self.budget > self._max_seq_len:
            self.budget = max(self.budget // 2, self._max_seq_len)
        elif policy.recomputed < blocks:  # a smaller budget may not help, since one rollout can be that long
            policy.recompute(min(blocks, policy.recomputed + math.ceil(blocks / 4)))
        elif self.budget > SMALLEST_BUDGET:
            self.budget //= 2
        else:
            raise RunError(
                "the trainer ran out of memory on a single rollout, with activation checkpointing in every block. "
                "Lower max_seq_len, use a smaller model, or free the device of other programs."
            )
        self._warn(
            f"the trainer ran out of memory. It tries again with micro-batches of {self.budget:,} tokens, "
            f"and activation checkpointing in {policy.recomputed} of {blocks} blocks. The gradient is the same."
        )


@contextmanager
def failing_together(policy: Policy) -> Iterator[None]:
    """If one rank runs out of memory in here, all of them learn of it: at the end, or at FSDP's next collective."""
    failed = False
    try:
        yield
    except FailedOnAnotherRank:
        raise _OutOfMemory from None
    except RuntimeError as error:
        if not _is_out_of_memory(error):
            raise
        if not policy.sharding.can_retry:
            raise RunError(
                "the trainer ran out of memory. A sharded model can try again only with torch 2.13 or newer, and "
                "with fewer trainer.copies than ranks. Lower trainer.micro_batch_tokens or max_seq_len."
            ) from error
        failed = True
    if on_any_rank(failed):
        raise _OutOfMemory


def _is_out_of_memory(error: RuntimeError) -> bool:
    """torch's CPU allocator raises no type of its own, so only its text tells."""
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # Linux counts KiB
