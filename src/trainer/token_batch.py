"""A batch as tensors: the loss's inputs, the metrics that follow from them, and their record in `tokens/`."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rl_core.errors import InputError
from rl_core.messages import Batch, Metrics
from rl_torch.saving import save_tensors
from trainer.batching.transfer import upload
from trainer.losses import LossBatch
from trainer.losses.objective import Objective

FORMAT = "1"
STEPS_KEPT = 20
PER_ROLLOUT = ("rewards", "truncated", "group_ids")


@dataclass
class TokenBatch:
    """A batch's sampled tokens end to end, on the CPU, with what the trainer found. NaN where it skipped."""

    step: int
    per_token: dict[str, Tensor]
    per_rollout: dict[str, Tensor]
    lengths: Tensor  # [rollouts]
    loss: float = 0.0  # in the first update
    tallies: dict[str, np.ndarray] = field(default_factory=dict)  # the sum and count of each metric of the loss
    computed: int = 0  # positions that went through the model, on all ranks
    trained: int = 0  # what they would have been, had nothing been shared or padded
    flops: float = 0.0

    @classmethod
    def of(cls, batch: Batch) -> "TokenBatch":
        rollouts = [rollout for group in batch.groups for rollout in group.rollouts]
        turns = [(index, turn) for rollout in rollouts for index, turn in enumerate(rollout.turns)]
        lengths = torch.tensor([rollout.sampled_tokens for rollout in rollouts])
        turn_lengths = torch.tensor([len(turn.sampled_ids) for _, turn in turns])
        per_token = {
            "token_ids": torch.tensor([token for _, turn in turns for token in turn.sampled_ids]),
            "sampler_logprobs": torch.tensor([logprob for _, turn in turns for logprob in turn.logprobs]).float(),
            "advantages": torch.tensor([rollout.advantage for rollout in rollouts]).float().repeat_interleave(lengths),
            "turn_ids": torch.tensor([index for index, _ in turns]).repeat_interleave(turn_lengths),
            "staleness": torch.tensor([batch.step - 1 - turn.version for _, turn in turns]).repeat_interleave(
                turn_lengths
            ),
        }
        per_token |= {name: torch.full((int(lengths.sum()),), torch.nan) for name in ("old_logprobs", "entropy")}
        per_rollout = {
            "rewards": torch.tensor([rollout.reward for rollout in rollouts]).float(),
            "truncated": torch.tensor([rollout.truncated for rollout in rollouts]),
            "group_ids": torch.tensor([index for index, group in enumerate(batch.groups) for _ in group.rollouts]),
        }
        return cls(batch.step, per_token, per_rollout, lengths)

    @classmethod
    def load(cls, folder: Path, step: int | None) -> "TokenBatch":
        """Without a step, the last."""
        steps = sorted(int(path.stem.removeprefix("step_")) for path in folder.glob("step_*[0-9].safetensors"))
        step = max(steps, default=0) if step is None else step
        if step not in steps:
            held = f"steps {steps[0]} to {steps[-1]}: a run keeps its last {STEPS_KEPT}" if steps else "no step"
            raise InputError(f"{folder} holds {held}.")
        try:
            with safe_open(path := folder / f"step_{step}.safetensors", "pt") as file:
                tensors, stamp = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
        except SafetensorError as error:
            raise InputError(f"{path} is damaged: {error}") from None
        if (stamp or {}).get("format") != FORMAT:
            raise InputError(f"{path} is not in format {FORMAT}. If a later Tercet wrote it, upgrade.")
        lengths, per_rollout = tensors.pop("lengths"), {name: tensors.pop(name) for name in PER_ROLLOUT}
        return cls(step, tensors, per_rollout, lengths)

    def weights(self, objective: Objective) -> Tensor:
        """What each token weighs in the average. Skipped tokens count in its denominator too."""
        return objective.weights(self.lengths, self.per_rollout["group_ids"]).repeat_interleave(self.lengths)

    def positions(self, rollouts: list[int]) -> Tensor:
        ends = self.lengths.cumsum(0)[rollouts]
        return torch.cat(
            [torch.arange(*span) for span in torch.stack([ends - self.lengths[rollouts], ends], 1).tolist()]
        )

    def loss_batch(
        self, rollouts: list[int], logprobs: Tensor, entropy: Tensor, **found: Tensor
    ) -> tuple[LossBatch, Tensor]:
        """Also where the real tokens are in its flattened rows. Indexing by the mask would make the host wait."""
        positions, lengths, device = self.positions(rollouts), self.lengths[rollouts], logprobs.device
        mask = torch.arange(max(lengths.tolist())) < lengths[:, None]
        real = upload(np.flatnonzero(mask.numpy()), device)
        flat = {name: upload(values[positions], device) for name, values in self.per_token.items()}
        flat |= found | {"logprobs": logprobs, "entropy": entropy}
        rows = {
            name: each.new_zeros(mask.numel()).index_copy(0, real, each).view_as(mask) for name, each in flat.items()
        }
        whole = {name: upload(values[rollouts], device) for name, values in self.per_rollout.items()}
        return LossBatch(**rows, **whole, mask=upload(mask, device), step=self.step), real

    def metrics(self) -> Metrics:
        computed = ~self.per_token["old_logprobs"].isnan()
        log_ratio = (self.per_token["old_logprobs"] - self.per_token["sampler_logprobs"])[computed].double()
        some = bool(computed.any())
        return {
            "loss": self.loss,
            "entropy": self.per_token["entropy"][computed].mean().item() if some else None,
            "mismatch_kl": (log_ratio.expm1() - log_ratio).mean().item() if some else None,
            "mismatch_median": log_ratio.abs().median().item() if some else None,
            "tokens/computed": self.computed,
            "tokens/trained": self.trained,
        } | {f"loss/{name}": float(total / count) for name, (total, count) in self.tallies.items()}

    def save(self, folder: Path) -> None:
        tensors = self.per_token | self.per_rollout | {"lengths": self.lengths}
        save_tensors(tensors, folder / f"step_{self.step}.safetensors", {"format": FORMAT, "step": str(self.step)})
        (folder / f"step_{self.step - STEPS_KEPT}.safetensors").unlink(missing_ok=True)
