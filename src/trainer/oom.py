"""Keeps a step within memory: when it runs out, the step starts again with smaller micro-batches."""

import gc
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from rl_core.errors import RunError
from trainer.distributed import max_over_ranks
from trainer.model.policy import Policy

Result = TypeVar("Result")
SMALLEST_BUDGET = 64


class _OutOfMemory(Exception):
    """On some rank. All of them raise it."""


class OomBackoff:
    def __init__(self, policy: Policy, tokens: int, max_seq_len: int, warn: Callable[[str], None]) -> None:
        self._policy, self.tokens, self._max_seq_len, self._warn = policy, tokens, max_seq_len, warn

    def run(self, work: Callable[[int], Result]) -> Result:
        """`work` takes the tokens that a micro-batch may have. What had to shrink stays so for later steps."""
        while True:
            try:
                return work(self.tokens)
            except _OutOfMemory:
                self._shrink()
            gc.collect()
            torch.cuda.empty_cache()

    def _shrink(self) -> None:
        recomputed, blocks = self._policy.recomputed, len(self._policy.blocks)
        if self.tokens > self._max_seq_len:
            self.tokens = max(self.tokens // 2, self._max_seq_len)
        elif recomputed < blocks:  # one rollout may be that long
            self._policy.recompute(min(blocks, recomputed + -(-blocks // 4)))
        elif self.tokens > SMALLEST_BUDGET:
            self.tokens //= 2
        else:
            raise RunError(
                "the trainer ran out of memory on a single rollout, with every block recomputed. "
                "Lower max_seq_len, use a smaller model, or free the device of other programs."
            )
        self._warn(
            f"the trainer ran out of memory. It tries again with micro-batches of {self.tokens:,} tokens, "
            f"recomputing {self._policy.recomputed} of {blocks} blocks. The gradient is the same."
        )


@contextmanager
def failing_together(policy: Policy) -> Iterator[None]:
    """If one rank runs out of memory in here, all of them learn of it at the end."""
    failed = False
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
            raise
        if policy.sharding.in_lockstep:  # the others are waiting for this rank in the middle of a pass
            raise RunError(
                "the trainer ran out of memory, and ranks that shard the model cannot try again. "
                "Lower trainer.micro_batch_tokens or max_seq_len, or give it more trainer.ranks."
            ) from error
        failed = True
    if max_over_ranks(failed):
        raise _OutOfMemory


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
