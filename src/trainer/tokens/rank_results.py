"""Collects what a rank's micro-batches compute beside the gradient, and merges it with the other ranks' results."""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trainer.batching.flops import FlopsModel, Span
from trainer.batching.transfer import upload
from trainer.distributed import gather
from trainer.losses.results import MetricSums
from trainer.model.policy import PolicyOutput
from trainer.tokens.batch import TokenBatch
from trainer.tokens.batch_loss import PartOfLoss


class RankResults:
    """Holds values for each token of the batch, which are 0 for the tokens that this rank has not computed.

    So a sum over the ranks gives the whole batch. All stays on the device until the end, so the host never waits.
    """

    def __init__(self, tokens: TokenBatch, device: torch.device, with_reference: bool) -> None:
        self._tokens = tokens
        self._device = device
        token_count = len(tokens.per_token["token_ids"])
        names = ["old_logprobs", "entropy", "ref_logprobs"] if with_reference else ["old_logprobs", "entropy"]
        self._per_token = {name: torch.zeros(token_count, device=device) for name in names}
        self._is_computed = torch.zeros(token_count, device=device)
        self._environment_logprobs = torch.zeros(len(tokens.environment.token_ids), device=device)
        self._loss = torch.zeros((), device=device)
        self._metric_sums: MetricSums = {}
        self._spans: list[Span] = []

    @torch.no_grad()
    def add(self, rollouts: list[int], output: PolicyOutput, ref_logprobs: Tensor | None) -> None:
        """Records what the model has computed for one micro-batch."""
        positions = upload(self._tokens.positions(rollouts), self._device)
        self._is_computed.index_fill_(0, positions, 1)
        self._per_token["old_logprobs"].index_copy_(0, positions, output.logprobs)
        self._per_token["entropy"].index_copy_(0, positions, output.entropy)
        if ref_logprobs is not None:
            self._per_token["ref_logprobs"].index_copy_(0, positions, ref_logprobs)
        if len(output.environment_logprobs):
            positions = upload(self._tokens.environment.positions(rollouts), self._device)
            self._environment_logprobs.index_copy_(0, positions, output.environment_logprobs)
        self._spans += output.spans

    @torch.no_grad()
    def add_loss(self, part: PartOfLoss) -> None:
        self._loss += part.value
        for name, sum_and_count in part.metric_sums.items():
            self._metric_sums[name] = sum_and_count + self._metric_sums.get(name, 0)

    def merge_update(self, flops_model: FlopsModel) -> None:
        """Every rank must call it. The counts add up over a step's updates, and the values are the first update's."""
        tokens = self._tokens
        self._merge_counts(flops_model)
        if tokens.has_old_logprobs:
            return
        tokens.loss = _sum_over_ranks(self._loss).item()
        if len(self._environment_logprobs):
            tokens.environment.logprobs = _sum_over_ranks(self._environment_logprobs)
        if not tokens.is_scored:
            self.merge_per_token()
        tokens.has_old_logprobs = True

    def merge_per_token(self) -> None:
        """Every rank must call it."""
        is_computed = _sum_over_ranks(self._is_computed) > 0
        for name, of_this_rank in self._per_token.items():
            self._tokens.per_token[name] = _sum_over_ranks(of_this_rank).where(is_computed, torch.nan)

    def _merge_counts(self, flops_model: FlopsModel) -> None:
        tokens = self._tokens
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


def _sum_over_ranks(values: Tensor) -> Tensor:
    total = values.cpu()
    dist.all_reduce(total)
    return total
