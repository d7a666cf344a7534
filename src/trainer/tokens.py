"""A batch as tensors: the loss's inputs, the metrics that follow from them, and their record in `tokens/`."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rl_core.messages import Batch, Metrics
from trainer.losses import LossBatch

FORMAT = "1"
STEPS_KEPT = 20


@dataclass
class Tokens:
    """A batch's sampled tokens end to end, on the CPU, with what the trainer found. NaN where it skipped."""

    step: int
    per_token: dict[str, Tensor]
    per_rollout: dict[str, Tensor]
    lengths: Tensor  # [rollouts]
    loss: float = 0.0
    computed: int = 0  # positions that went through the model, on all ranks

    @classmethod
    def of(cls, batch: Batch) -> "Tokens":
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
        per_rollout = {
            "rewards": torch.tensor([rollout.reward for rollout in rollouts]).float(),
            "truncated": torch.tensor([rollout.truncated for rollout in rollouts]),
            "group_ids": torch.tensor([index for index, group in enumerate(batch.groups) for _ in group.rollouts]),
        }
        return cls(batch.step, per_token, per_rollout, lengths)

    def positions(self, rollouts: list[int]) -> Tensor:
        ends = self.lengths.cumsum(0).tolist()
        return torch.cat([torch.arange(ends[index] - int(self.lengths[index]), ends[index]) for index in rollouts])

    def loss_batch(self, rollouts: list[int], logprobs: Tensor, entropy: Tensor) -> LossBatch:
        positions, lengths = self.positions(rollouts), self.lengths[rollouts].tolist()
        flat = {name: values[positions].to(logprobs.device) for name, values in self.per_token.items()}
        # There is one update a step, so the logprobs before it are these.
        flat |= {"logprobs": logprobs, "old_logprobs": logprobs.detach(), "entropy": entropy}
        flat["mask"] = torch.ones_like(logprobs, dtype=torch.bool)
        return LossBatch(
            **{name: pad_sequence(values.split(lengths), batch_first=True) for name, values in flat.items()},
            **{name: values[rollouts].to(logprobs.device) for name, values in self.per_rollout.items()},
            step=self.step,
        )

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
        }

    def save(self, folder: Path) -> None:
        tensors = self.per_token | self.per_rollout | {"lengths": self.lengths}
        save_file(tensors, folder / f"step_{self.step}.safetensors", {"format": FORMAT, "step": str(self.step)})
        (folder / f"step_{self.step - STEPS_KEPT}.safetensors").unlink(missing_ok=True)
