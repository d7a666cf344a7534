"""Measures how far an update has moved the policy, on some rollouts of the batch that made it."""

from statistics import fmean

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.config import Sampling
from rl_core.messages import TrainBatch, TrainGroup
from trainer.model.policy import Policy
from trainer.oom import OomBackoff, failing_together
from trainer.scoring import score_this_ranks_share

MAX_GROUPS = 8
MAX_LOG_RATIO = 2.0  # one rare token, whose probability has changed a thousandfold, must not decide the rate


def groups_with_signal(batch: TrainBatch) -> list[TrainGroup]:
    return [group for group in batch.groups if group.has_signal]


class DivergenceMeter:
    """Scores some rollouts of a batch, and later tells how far the policy has moved on them."""

    def __init__(self, policy: Policy, backoff: OomBackoff, batch: TrainBatch, sampling: Sampling) -> None:
        """The policy must have its weights from before the update. Every rank must make a meter, and call it."""
        self._policy = policy
        self._backoff = backoff
        self._sampling = sampling
        # An update moves the groups with signal most. With a KL penalty or an entropy bonus, there may be none.
        groups = groups_with_signal(batch) or batch.groups
        self._rollouts = [rollout for group in groups[:MAX_GROUPS] for rollout in group.rollouts]
        self.mean_length = fmean(rollout.sampled_tokens for rollout in self._rollouts)
        self._old_logprobs = backoff.run(self._logprobs)

    def measure(self) -> float:
        """Estimates the KL a rollout by Schulman's k2: half the squared log-ratio of each token, summed."""
        log_ratio = self._backoff.run(self._logprobs) - self._old_logprobs
        log_ratio = log_ratio.nan_to_num(nan=MAX_LOG_RATIO).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        return log_ratio.double().square().sum().item() / 2 / len(self._rollouts)

    def _logprobs(self, budget: int) -> Tensor:
        """Returns the logprobs of all sampled tokens, on every rank."""
        with failing_together(self._policy):
            logprobs = torch.cat(score_this_ranks_share(self._policy, self._rollouts, self._sampling, budget))
        dist.all_reduce(logprobs)
        return logprobs
