"""Holds a batch as tensors: the loss's inputs, and the metrics that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rl_core.algorithm.state import State
from rl_core.messages import Metrics, TrainBatch, TrainRollout
from trainer.batching.ragged import Padding, positions_of
from trainer.batching.transfer import upload
from trainer.losses import LossBatch
from trainer.losses.api import NamedValues
from trainer.losses.objective import Objective
from trainer.tokens.environment import EnvironmentTokens


@dataclass
class TokenBatch:
    """Holds a batch's sampled tokens end to end, on the CPU, and what the trainer has computed for them.

    The keys of `per_token` and `per_rollout` are fields of `LossBatch`. A token that was skipped has NaN.
    """

    step: int
    per_token: dict[str, Tensor]  # each is [sampled tokens]
    per_rollout: dict[str, Tensor]  # each is [rollouts]
    lengths: Tensor  # [rollouts], how many tokens each has sampled
    algorithms: Tensor  # [rollouts], the index of the objective that trains each
    values: dict[str, Tensor]  # from `annotate`. Each is [sampled tokens], and 0 in a rollout that has none
    environment: EnvironmentTokens
    by_teacher: Tensor  # [rollouts]
    states: dict[str, State] = field(default_factory=dict)  # that the losses saw, by the objective's label
    is_scored: bool = False  # whether a pass before the first update has computed every token
    has_old_logprobs: bool = False  # whether the step's first update has been computed
    loss: float = 0.0  # in the first update
    metric_sums: dict[str, np.ndarray] = field(default_factory=dict)  # the sum and count of each metric of the loss
    computed: int = 0  # positions that went through the model, on all ranks
    trained: int = 0  # what those would have been without sharing or padding. Both count prompts, in every update
    flops: float = 0.0

    @classmethod
    def of(cls, batch: TrainBatch) -> Self:
        rollouts = batch.rollouts
        group_sizes = torch.tensor([len(group.rollouts) for group in batch.groups])
        per_rollout = {
            "rewards": torch.tensor([rollout.reward for rollout in rollouts]).float(),
            "truncated": torch.tensor([rollout.truncated for rollout in rollouts]),
            "group_ids": torch.arange(len(batch.groups)).repeat_interleave(group_sizes),
        }
        return cls(
            step=batch.step,
            per_token=_per_token(rollouts, batch.step),
            per_rollout=per_rollout,
            lengths=torch.tensor([rollout.sampled_tokens for rollout in rollouts]),
            algorithms=torch.tensor([group.algorithm for group in batch.groups]).repeat_interleave(group_sizes),
            values=_annotated_values(rollouts),
            environment=EnvironmentTokens.of(rollouts),
            by_teacher=torch.tensor([rollout.by_teacher for rollout in rollouts]),
        )

    def weights(self, objectives: Sequence[Objective]) -> Tensor:
        """Returns what each token weighs in the average. Every token of the batch counts in its denominator."""
        by_objective = [objective.weights(self.lengths, self.per_rollout["group_ids"]) for objective in objectives]
        per_rollout = torch.stack(by_objective).gather(0, self.algorithms[None])[0]
        return per_rollout.repeat_interleave(self.lengths)

    def positions(self, rollouts: list[int]) -> Tensor:
        """Returns where the tokens of these rollouts are in `per_token`."""
        return positions_of(self.lengths, rollouts)

    def computed_rollouts(self) -> list[int]:
        """Lists the rollouts that have gone through the model."""
        first_positions = self.lengths.cumsum(0) - self.lengths
        return self.per_token["old_logprobs"][first_positions].isnan().logical_not().nonzero()[:, 0].tolist()

    def loss_batch(self, rollouts: list[int], fresh: dict[str, Tensor]) -> tuple[LossBatch, Padding]:
        """Pads these rollouts into rows for the loss. `fresh` has their "logprobs", and replaces recorded tensors."""
        device = fresh["logprobs"].device
        padding = Padding(self.lengths[rollouts], device)
        positions = self.positions(rollouts)

        def rows_of(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: padding.pad(upload(values[positions], device)) for name, values in tensors.items()}

        recorded = {name: values for name, values in self.per_token.items() if name not in fresh}
        per_token = rows_of(recorded) | {name: padding.pad(values) for name, values in fresh.items()}
        per_rollout = {name: upload(values[rollouts], device) for name, values in self.per_rollout.items()}
        tensors: dict[str, Any] = per_token | per_rollout
        return LossBatch(
            **tensors, mask=padding.mask, step=self.step, values=NamedValues(rows_of(self.values))
        ), padding

    def whole_batch(self, algorithm: int) -> LossBatch | None:
        """Returns all of one algorithm's rollouts that have been computed, as they were before the first update."""
        algorithms = self.algorithms.tolist()
        rollouts = [rollout for rollout in self.computed_rollouts() if algorithms[rollout] == algorithm]
        if not rollouts:
            return None
        batch, _ = self.loss_batch(rollouts, {"logprobs": self.per_token["old_logprobs"][self.positions(rollouts)]})
        return batch

    def metrics(self) -> Metrics:
        metrics: Metrics = {
            "loss": self.loss,
            "entropy": None,
            "mismatch_kl": None,
            "mismatch_median": None,
            "tokens/computed": self.computed,
            "tokens/trained": self.trained,
        }
        is_computed = ~self.per_token["old_logprobs"].isnan()
        if is_computed.any():
            metrics["entropy"] = self.per_token["entropy"][is_computed].mean().item()
        is_comparable = is_computed & ~self.by_teacher.repeat_interleave(self.lengths)
        if is_comparable.any():
            log_ratio = (self.per_token["old_logprobs"] - self.per_token["sampler_logprobs"])[is_comparable].double()
            metrics["mismatch_kl"] = (log_ratio.expm1() - log_ratio).mean().item()  # Schulman's k3 estimate
            metrics["mismatch_median"] = log_ratio.abs().median().item()
        for name, (total, count) in self.metric_sums.items():
            metrics[name] = float(total / count)
        return metrics


def advantages_of(rollouts: Sequence[TrainRollout]) -> Tensor:
    """Returns each sampled token's advantage."""
    advantages: list[float] = []
    for rollout in rollouts:
        for turn in rollout.turns:
            advantages += turn.advantages or [rollout.advantage] * len(turn.sampled_ids)
    return torch.tensor(advantages).float()


def _per_token(rollouts: list[TrainRollout], step: int) -> dict[str, Tensor]:
    token_ids: list[int] = []
    sampler_logprobs: list[float] = []
    turn_lengths, turn_ids, staleness = [], [], []  # one entry for each turn
    for rollout in rollouts:
        for turn_id, turn in enumerate(rollout.turns):
            token_ids += turn.sampled_ids
            sampler_logprobs += turn.logprobs
            turn_lengths.append(len(turn.sampled_ids))
            turn_ids.append(turn_id)
            staleness.append(step - 1 - turn.version)

    tokens_of_turn = torch.tensor(turn_lengths)
    return {
        "token_ids": torch.tensor(token_ids),
        "sampler_logprobs": torch.tensor(sampler_logprobs).float(),
        "advantages": advantages_of(rollouts),
        "turn_ids": torch.tensor(turn_ids).repeat_interleave(tokens_of_turn),
        "staleness": torch.tensor(staleness).repeat_interleave(tokens_of_turn),
        "old_logprobs": torch.full((len(token_ids),), torch.nan),
        "entropy": torch.full((len(token_ids),), torch.nan),
    }


def _annotated_values(rollouts: list[TrainRollout]) -> dict[str, Tensor]:
    turns = [turn for rollout in rollouts for turn in rollout.turns]
    by_name = {}
    for name in sorted({name for turn in turns for name in turn.values}):
        values: list[float] = []
        for turn in turns:
            values += turn.values.get(name) or [0.0] * len(turn.sampled_ids)
        by_name[name] = torch.tensor(values).float()
    return by_name
