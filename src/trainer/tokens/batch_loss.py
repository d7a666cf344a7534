"""Computes some rollouts' part of a batch's loss. Training and `rl loss replay` both use it.

    loss = sum over the sampled tokens of (token's weight * token's loss)
         + sum over the environment's tokens of token's loss / their number

The weights and that number come from the whole batch. So the parts add up to the same loss, however it is split.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from trainer.batching.ragged import positions_of
from trainer.batching.transfer import upload
from trainer.losses.objective import Objective
from trainer.losses.results import MetricSums
from trainer.tokens.batch import TokenBatch


@dataclass
class PartOfLoss:
    value: Tensor  # one number, with gradient
    metric_sums: MetricSums = field(default_factory=dict)  # by the metric's full name

    def add(self, objective: Objective, value: Tensor, metric_sums: MetricSums) -> None:
        self.value = self.value + value
        self.metric_sums |= {objective.metric_name("loss", name): pair for name, pair in metric_sums.items()}


class BatchLoss:
    """Gives each rollout to the objective of its environment, and weighs the results."""

    def __init__(self, tokens: TokenBatch, objectives: Sequence[Objective]) -> None:
        self._tokens = tokens
        self._objectives = objectives
        self._algorithms: list[int] = tokens.algorithms.tolist()
        self._token_weights = tokens.weights(objectives)  # [sampled tokens of the whole batch]
        self.largest_weight = self._token_weights.max().item()

    def of(self, rollouts: list[int], fresh: dict[str, Tensor], environment_logprobs: Tensor) -> PartOfLoss:
        """`fresh` holds what the model has just computed for the sampled tokens of these rollouts, end to end."""
        tokens = self._tokens
        device = fresh["logprobs"].device
        part = PartOfLoss(fresh["logprobs"].new_zeros(()))
        for number, objective in enumerate(self._objectives):
            rows = [row for row, rollout in enumerate(rollouts) if self._algorithms[rollout] == number]
            if not rows:
                continue
            own_rollouts = [rollouts[row] for row in rows]

            sampled = upload(positions_of(tokens.lengths[rollouts], rows), device)
            own_fresh = {name: values.index_select(0, sampled) for name, values in fresh.items()}
            part.add(objective, *self._on_sampled(objective, own_rollouts, own_fresh))

            written = positions_of(tokens.environment.lengths[rollouts], rows)
            if objective.declared.on_environment and len(written):
                own_logprobs = environment_logprobs.index_select(0, upload(written, device))
                part.add(objective, *self._on_environment(objective, own_rollouts, own_logprobs))
        return part

    def _on_sampled(
        self, objective: Objective, rollouts: list[int], fresh: dict[str, Tensor]
    ) -> tuple[Tensor, MetricSums]:
        batch, padding = self._tokens.loss_batch(rollouts, fresh)
        losses, metric_sums = objective(batch)  # [rollouts, tokens]
        weights = upload(self._token_weights[self._tokens.positions(rollouts)].float(), losses.device)
        return (padding.unpad(losses) * weights).sum(), metric_sums

    def _on_environment(self, objective: Objective, rollouts: list[int], logprobs: Tensor) -> tuple[Tensor, MetricSums]:
        tokens = self._tokens
        rewards = upload(tokens.per_rollout["rewards"][rollouts], logprobs.device)
        batch, padding = tokens.environment.padded(rollouts, logprobs, rewards, tokens.step)
        losses, metric_sums = objective.on_environment(batch)
        return padding.unpad(losses).sum() / len(tokens.environment.token_ids), metric_sums
