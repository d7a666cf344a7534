"""Shows the whole batch to an algorithm's `before_step` and `after_step`, and keeps its state the same on all ranks."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rl_core.config import Sampling
from rl_core.messages import Metrics, TrainBatch
from trainer import distributed
from trainer.batching.packing import to_sequences
from trainer.gradient import micro_batches_of_this_rank
from trainer.losses.objective import Objective, StepHook, needs_of
from trainer.model.policy import Policy
from trainer.oom import OomBackoff, failing_together
from trainer.tokens.batch import TokenBatch
from trainer.tokens.rank_results import RankResults


@dataclass
class StepHooks:
    """Runs the hooks of one step. Every rank must call its methods."""

    policy: Policy
    backoff: OomBackoff
    sampling: Sampling
    objectives: Sequence[Objective]

    def before_step(self, batch: TrainBatch) -> TokenBatch:
        """Returns the batch as tensors. If a loss has this hook, a forward pass first computes all of its tokens."""
        tokens = TokenBatch.of(batch)
        if any(objective.declared.before_step for objective in self.objectives):
            self.backoff.run(lambda budget: self._score(batch, tokens, budget))
            self._run("before_step", tokens)
        tokens.states = {objective.label: objective.state for objective in self.objectives}
        return tokens

    def after_step(self, tokens: TokenBatch) -> Metrics:
        """Shows the hook what the step's first update has computed. Returns each number of the state as a metric."""
        self._run("after_step", tokens)
        metrics: Metrics = {}
        for objective in self.objectives:
            for name, value in objective.state.items():
                if type(value) in (int, float):
                    metrics[objective.metric_name("state", name)] = value
        return metrics

    def _run(self, hook: StepHook, tokens: TokenBatch) -> None:
        for number, objective in enumerate(self.objectives):
            if hook in objective.functions and (whole_batch := tokens.whole_batch(number)):
                objective.run_hook(hook, whole_batch)
                # Each rank has its own random numbers, so rank 0's result counts.
                objective.state = json.loads(distributed.broadcast(json.dumps(objective.state).encode()))

    @torch.no_grad()
    def _score(self, batch: TrainBatch, tokens: TokenBatch, budget: int) -> None:
        policy = self.policy
        with_reference = "ref_logprobs" in needs_of(self.objectives)
        sequences = {index: to_sequences(rollout) for index, rollout in enumerate(batch.rollouts)}
        results = RankResults(tokens, policy.device, with_reference)
        with policy.sharding.passes(), failing_together(policy):
            for micro_batch in micro_batches_of_this_rank(policy, sequences, budget):
                reference = policy.reference_logprobs(micro_batch.sequences, self.sampling) if with_reference else None
                output = policy(micro_batch.sequences, self.sampling)
                if not micro_batch.is_filler:
                    results.add(micro_batch.rollouts, output, reference)
        results.merge_per_token()
        tokens.is_scored = True
