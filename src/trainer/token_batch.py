"""Holds a batch as tensors: the loss's inputs, the metrics that follow from them, and their record in `tokens/`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rl_core.errors import InputError
from rl_core.messages import Metrics, TrainBatch
from rl_torch.saving import save_tensors
from trainer.batching.transfer import upload
from trainer.losses import LossBatch
from trainer.losses.objective import Objective

FORMAT = "1"
STEPS_KEPT = 20
PER_ROLLOUT = ("rewards", "truncated", "group_ids")


@dataclass
class TokenBatch:
    """Holds a batch's sampled tokens end to end, on the CPU, and what the trainer has computed for them.

    The keys of `per_token` and `per_rollout` are fields of `LossBatch`. A token that was skipped has NaN.
    """

    step: int
    per_token: dict[str, Tensor]  # each is [sampled tokens]
    per_rollout: dict[str, Tensor]  # each is [rollouts]
    lengths: Tensor  # [rollouts], how many tokens each has sampled
    has_old_logprobs: bool = False  # whether the step's first update has been computed
    loss: float = 0.0  # in the first update
    metric_sums: dict[str, np.ndarray] = field(default_factory=dict)  # the sum and count of each metric of the loss
    computed: int = 0  # positions that went through the model, on all ranks
    trained: int = 0  # what those would have been without sharing or padding. Both count prompts, in every update
    flops: float = 0.0

    @classmethod
    def of(cls, batch: TrainBatch) -> Self:
        rollouts = batch.rollouts
        token_ids: list[int] = []
        sampler_logprobs: list[float] = []
        turn_lengths, turn_ids, staleness = [], [], []  # one entry for each turn
        for rollout in rollouts:
            for turn_id, turn in enumerate(rollout.turns):
                token_ids += turn.sampled_ids
                sampler_logprobs += turn.logprobs
                turn_lengths.append(len(turn.sampled_ids))
                turn_ids.append(turn_id)
                staleness.append(batch.step - 1 - turn.version)

        lengths = torch.tensor([rollout.sampled_tokens for rollout in rollouts])
        tokens_of_turn = torch.tensor(turn_lengths)
        advantages = torch.tensor([rollout.advantage for rollout in rollouts]).float()
        per_token = {
            "token_ids": torch.tensor(token_ids),
            "sampler_logprobs": torch.tensor(sampler_logprobs).float(),
            "advantages": advantages.repeat_interleave(lengths),
            "turn_ids": torch.tensor(turn_ids).repeat_interleave(tokens_of_turn),
            "staleness": torch.tensor(staleness).repeat_interleave(tokens_of_turn),
            "old_logprobs": torch.full((len(token_ids),), torch.nan),
            "entropy": torch.full((len(token_ids),), torch.nan),
        }
        per_rollout = {
            "rewards": torch.tensor([rollout.reward for rollout in rollouts]).float(),
            "truncated": torch.tensor([rollout.truncated for rollout in rollouts]),
            "group_ids": torch.tensor([group_id for group_id, group in enumerate(batch.groups) for _ in group]),
        }
        return cls(batch.step, per_token, per_rollout, lengths)

    def weights(self, objective: Objective) -> Tensor:
        """Returns what each token weighs in the average. Skipped tokens count in its denominator too."""
        per_rollout = objective.weights(self.lengths, self.per_rollout["group_ids"])
        return per_rollout.repeat_interleave(self.lengths)

    def positions(self, rollouts: list[int]) -> Tensor:
        """Returns where the tokens of these rollouts are in `per_token`."""
        ends = self.lengths.cumsum(0)[rollouts]
        starts = ends - self.lengths[rollouts]
        return torch.cat([torch.arange(start, end) for start, end in zip(starts.tolist(), ends.tolist(), strict=True)])

    def loss_batch(
        self,
        rollouts: list[int],
        logprobs: Tensor,
        entropy: Tensor,
        old_logprobs: Tensor | None = None,
        ref_logprobs: Tensor | None = None,
    ) -> tuple[LossBatch, Tensor]:
        """Pads these rollouts into rows for the loss. The tensors that are given replace the recorded ones.

        Also returns where the real tokens are in the flattened rows. Indexing by the mask would make the host wait.
        """
        device = logprobs.device
        lengths = self.lengths[rollouts]
        mask = torch.arange(max(lengths.tolist())) < lengths[:, None]  # [rollouts, tokens]
        real_tokens = upload(np.flatnonzero(mask.numpy()), device)

        def pad(values: Tensor) -> Tensor:
            return values.new_zeros(mask.numel()).index_copy(0, real_tokens, values).view_as(mask)

        positions = self.positions(rollouts)
        per_token = {name: upload(values[positions], device) for name, values in self.per_token.items()}
        per_token["entropy"] = entropy
        per_token["logprobs"] = logprobs
        if old_logprobs is not None:
            per_token["old_logprobs"] = old_logprobs
        if ref_logprobs is not None:
            per_token["ref_logprobs"] = ref_logprobs

        padded = {name: pad(values) for name, values in per_token.items()}
        per_rollout = {name: upload(values[rollouts], device) for name, values in self.per_rollout.items()}
        return LossBatch(**padded, **per_rollout, mask=upload(mask, device), step=self.step), real_tokens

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
            log_ratio = (self.per_token["old_logprobs"] - self.per_token["sampler_logprobs"])[is_computed].double()
            metrics["entropy"] = self.per_token["entropy"][is_computed].mean().item()
            metrics["mismatch_kl"] = (log_ratio.expm1() - log_ratio).mean().item()  # Schulman's k3 estimate
            metrics["mismatch_median"] = log_ratio.abs().median().item()
        for name, (total, count) in self.metric_sums.items():
            metrics[f"loss/{name}"] = float(total / count)
        return metrics

    def save(self, folder: Path) -> None:
        """Writes this step's file, and deletes the one that is now too old."""
        tensors = self.per_token | self.per_rollout | {"lengths": self.lengths}
        save_tensors(tensors, folder / f"step_{self.step}.safetensors", {"format": FORMAT, "step": str(self.step)})
        (folder / f"step_{self.step - STEPS_KEPT}.safetensors").unlink(missing_ok=True)

    @classmethod
    def load(cls, folder: Path, step: int | None) -> Self:
        """Reads what `save` has written. Without a step, it reads the last."""
        steps = sorted(int(path.stem.removeprefix("step_")) for path in folder.glob("step_*[0-9].safetensors"))
        if not steps:
            raise InputError(f"{folder} holds no step.")
        if step is None:
            step = steps[-1]
        if step not in steps:
            raise InputError(f"{folder} holds steps {steps[0]} to {steps[-1]}: a run keeps its last {STEPS_KEPT}.")

        path = folder / f"step_{step}.safetensors"
        try:
            with safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                metadata = file.metadata() or {}
        except SafetensorError as error:
            raise InputError(f"{path} is damaged: {error}") from None
        if metadata.get("format") != FORMAT:
            raise InputError(f"{path} is not in format {FORMAT}. If a later Tercet wrote it, upgrade.")

        lengths = tensors.pop("lengths")
        per_rollout = {name: tensors.pop(name) for name in PER_ROLLOUT}
        return cls(step, tensors, per_rollout, lengths, has_old_logprobs=True)
