"""Rollouts have different numbers of tokens. Their values are stored end to end, and padded into rows for a loss."""

import numpy as np
import torch
from torch import Tensor

from trainer.batching.transfer import upload


def positions_of(lengths: Tensor, rollouts: list[int]) -> Tensor:
    """Returns where the tokens of these rollouts are, among those of all rollouts end to end."""
    ends = lengths.cumsum(0)[rollouts]
    starts = ends - lengths[rollouts]
    return torch.cat([torch.arange(start, end) for start, end in zip(starts.tolist(), ends.tolist(), strict=True)])


class Padding:
    """Converts between values end to end and rows of these lengths. Indexing by the mask would make the host wait."""

    def __init__(self, lengths: Tensor, device: torch.device) -> None:
        mask = torch.arange(max(lengths.tolist())) < lengths[:, None]  # [rollouts, tokens]
        self._real_tokens = upload(np.flatnonzero(mask.numpy()), device)
        self.mask = upload(mask, device)

    def pad(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.mask.numel()).index_copy(0, self._real_tokens, values).view_as(self.mask)

    def unpad(self, rows: Tensor) -> Tensor:
        return rows.flatten().index_select(0, self._real_tokens)
