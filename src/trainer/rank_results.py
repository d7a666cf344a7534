"""Collects what a rank's micro-batches compute beside the gradient, and merges it with the other ranks' results."""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trainer.batching.flops import FlopsModel, Span
from trainer.batching.transfer import upload
from trainer.distributed import gather
from trainer.model.policy import PolicyOutput
from trainer.token_batch import TokenBatch


class RankResults:
    """Holds values for each sampled token of the batch, which are 0 for the tokens that this rank has not computed.

    So a sum over the ranks gives the whole batch. All stays on the device until the end, so the host never waits.
    """

    def __init__(self, token_count: int, device: torch.device, with_reference: bool) -> None:
        self._device = device
        self._is_computed = torch.zeros(token_count, device=device)
        self._losses = torch.zeros(token_count, device=device)
        self._logprobs = torch.zeros(token_count, device=device)
        self._entropy = torch.zeros(token_count, device=device)
        self._ref_logprobs = torch.zeros(token_count, device=device) if with_reference else None
        self._metric_sums: dict[str, Tensor] = {}  # the sum and the count of each metric of the loss
        self._spans: list[Span] = []

    @torch.no_grad()
    def add(
        self,
        positions: Tensor,
        output: PolicyOutput,
        losses: Tensor,
        ref_logprobs: Tensor | None,
        metric_sums: dict[str, Tensor],
    ) -> None:
        """Records one micro-batch, whose sampled tokens are at `positions` among the batch's."""
        positions = upload(positions, self._device)
        self._is_computed.index_fill_(0, positions, 1)
        self._losses.index_copy_(0, positions, losses.float())
        self._logprobs.index_copy_(0, positions, output.logprobs)
        self._entropy.index_copy_(0, positions, output.entropy)
        if self._ref_logprobs is not None and ref_logprobs is not None:
            self._ref_logprobs.index_copy_(0, positions, ref_logprobs)
        for name, sum_and_count in metric_sums.items():
            self._metric_sums[name] = sum_and_count + self._metric_sums.get(name, 0)
        self._spans += output.spans

    def merge_into(self, tokens: TokenBatch, token_weights: Tensor, flops_model: FlopsModel) -> None:
        """Every rank must call it. The counts add up over a step's updates, and the values are the first update's."""
        self._merge_counts(tokens, flops_model)
        if not tokens.has_old_logprobs:
            self._merge_values(tokens, token_weights)

    def _merge_counts(self, tokens: TokenBatch, flops_model: FlopsModel) -> None:
        counts = {
            "computed": sum(span.end - span.start for span in self._spans),
            "flops": flops_model.flops(self._spans, sampled=int(self._is_computed.cpu().sum())),
            "metric_sums": {name: pair.tolist() for name, pair in self._metric_sums.items()},
        }
        for rank_counts in gather(counts):
            tokens.computed += rank_counts["computed"]
            tokens.flops += rank_counts["flops"]
            for name, sum_and_count in rank_counts["metric_sums"].items():
                tokens.metric_sums[name] = np.add(sum_and_count, tokens.metric_sums.get(name, 0))

    def _merge_values(self, tokens: TokenBatch, token_weights: Tensor) -> None:
        is_computed = _sum_over_ranks(self._is_computed) > 0
        tokens.loss = (_sum_over_ranks(self._losses).double() @ token_weights).item()
        values = {"old_logprobs": self._logprobs, "entropy": self._entropy, "ref_logprobs": self._ref_logprobs}
        for name, of_this_rank in values.items():
            if of_this_rank is not None:
                tokens.per_token[name] = _sum_over_ranks(of_this_rank).where(is_computed, torch.nan)
        tokens.has_old_logprobs = True


def _sum_over_ranks(values: Tensor) -> Tensor:
    total = values.cpu()
    dist.all_reduce(total)
    return total
