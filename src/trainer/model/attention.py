"""Attention over a prefix tree in one row. Its cost follows the branches, not the square of the row.

Each branch attends to a copy of the keys on its path. Autograd sums the copies' gradients back into the shared nodes.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from trainer.batching.prefix_tree import Branch, Tree
from trainer.batching.transfer import upload

TREE = "tercet_tree"
TILE = 128  # short branches go together, up to this many queries, since each call has a price


class FlashTreeAttention:
    """One call of FlashAttention for all branches. It needs CUDA and 16 bits."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self.keys = upload(np.concatenate([branch.path for branch in tree.branches]), device)
        sizes = np.array([(0, 0), *((branch.size, len(branch.path)) for branch in tree.branches)])
        self._starts = [upload(column.cumsum(dtype=np.int32), device) for column in sizes.T]
        self._longest = sizes.max(0).tolist()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        # Its causal mask aligns the last query with the last key, so a branch sees all its ancestors.
        limits = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        return torch.ops.aten._flash_attention_forward(
            query, key, value, *self._starts, *self._longest, 0.0, True, False, scale=scale, **limits
        )[0]


class SdpaTreeAttention:
    """One call of SDPA for each run of branches, on any device."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        runs: list[list[Branch]] = []
        for branch in tree.branches:
            if not runs or branch.path[-1] - runs[-1][0].path[-runs[-1][0].size] >= TILE:
                runs.append([])
            runs[-1].append(branch)
        # In depth-first order, the ancestors of a run's first branch include those of the others.
        keys = [np.concatenate([run[0].path, np.arange(run[0].path[-1], run[-1].path[-1]) + 1]) for run in runs]
        self.keys = upload(np.concatenate(keys), device)
        self._query_counts = [sum(branch.size for branch in run) for run in runs]
        self._key_counts = [len(each) for each in keys]
        self._plain = [len(run) == 1 and run[0].size == len(run[0].path) for run in runs]
        self._ends, self._positions = upload(tree.ends, device), upload(tree.positions, device)
        self._masks: dict[int | None, list[Tensor | None]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        if window not in self._masks:
            self._masks[window] = self._make_masks(window, query.dtype)
        if key.is_cuda:  # its kernel for masks cannot share keys among heads
            key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
        pieces = query.split(self._query_counts), key.split(self._key_counts), value.split(self._key_counts)
        outputs = []
        for *parts, mask in zip(*pieces, self._masks[window], strict=True):
            q, k, v = (part.transpose(0, 1)[None] for part in parts)
            output = nn.functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
            )
            outputs.append(output.squeeze(0).transpose(0, 1))
        return torch.cat(outputs)

    def _make_masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor | None]:
        """Additive, since SDPA would convert a boolean mask, and keep the result, once for every layer."""
        masks: list[Tensor | None] = []
        for keys, count, plain in zip(self.keys.split(self._key_counts), self._query_counts, self._plain, strict=True):
            if plain and count <= (window or count):
                masks.append(None)
                continue
            queries = keys[-count:, None]
            hidden = (queries < keys) | (queries >= self._ends[keys])
            if window:
                hidden |= self._positions[queries] - self._positions[keys] >= window
            masks.append(torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf))
        return masks


def _tree_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, nodes, size]
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    tree: FlashTreeAttention | SdpaTreeAttention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    if len(tree.keys) > len(key):  # through fp32, in which the copies' gradients are then summed
        key, value = (part.float().index_select(0, tree.keys).to(part.dtype) for part in (key, value))
    return tree.attend(query, key, value, scaling, sliding_window)[None], None


# A compiled block stops at attention, so that no graph depends on a tree's shape.
AttentionInterface.register(TREE, torch.compiler.disable(_tree_attention))
