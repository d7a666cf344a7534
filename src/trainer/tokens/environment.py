"""Holds, as tensors, the tokens of a batch that the environment wrote. Most algorithms train on none."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from rl_core.messages import TrainRollout
from trainer.batching.ragged import Padding, positions_of
from trainer.batching.transfer import upload
from trainer.losses import EnvironmentBatch


@dataclass
class EnvironmentTokens:
    """Holds those tokens end to end, on the CPU."""

    lengths: Tensor  # [rollouts]
    # Each of these is [the environment's tokens].
    token_ids: Tensor
    turn_ids: Tensor
    from_tool: Tensor
    logprobs: Tensor  # the trainer's, in the step's first update

    @classmethod
    def of(cls, rollouts: list[TrainRollout]) -> Self:
        lengths = []
        tokens: list[tuple[int, int, bool]] = []  # the id, the turn, and whether a tool wrote it
        for rollout in rollouts:
            tokens_before = len(tokens)
            for turn_id, turn in enumerate(rollout.turns):
                for span in turn.environment_spans:
                    ids = turn.new_prompt_ids[span.start - turn.kept : span.end - turn.kept]
                    tokens += [(token, turn_id, span.from_tool) for token in ids]
            lengths.append(len(tokens) - tokens_before)
        token_ids, turn_ids, from_tool = torch.tensor(tokens, dtype=torch.long).reshape(len(tokens), 3).T.contiguous()
        return cls(
            torch.tensor(lengths), token_ids.clone(), turn_ids.clone(), from_tool.bool(), torch.zeros(len(tokens))
        )

    @classmethod
    def empty(cls, rollouts: int) -> Self:
        return cls.of([TrainRollout([], 0, 0, False)] * rollouts)

    def positions(self, rollouts: list[int]) -> Tensor:
        return positions_of(self.lengths, rollouts)

    def padded(
        self, rollouts: list[int], logprobs: Tensor, rewards: Tensor, step: int
    ) -> tuple[EnvironmentBatch, Padding]:
        """Pads these rollouts into rows. `logprobs` and `rewards` are theirs alone."""
        padding = Padding(self.lengths[rollouts], logprobs.device)
        positions = self.positions(rollouts)

        def rows_of(values: Tensor) -> Tensor:
            return padding.pad(upload(values[positions], logprobs.device))

        batch = EnvironmentBatch(
            logprobs=padding.pad(logprobs),
            mask=padding.mask,
            token_ids=rows_of(self.token_ids),
            turn_ids=rows_of(self.turn_ids),
            from_tool=rows_of(self.from_tool),
            rewards=rewards,
            step=step,
        )
        return batch, padding
