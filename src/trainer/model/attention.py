"""Computes attention over a prefix tree in one row. Its cost follows the branches, not the square of the row.

Each branch attends to a copy of the keys on its path. Autograd sums the copies' gradients back into the shared nodes.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from trainer.batching.prefix_tree import Branch, Tree
from trainer.batching.transfer import upload

TREE_ATTENTION = "tercet_tree"  # the name under which transformers finds it
TILE_QUERIES = 128  # short branches go together, up to this many queries, since each call has a price


class FlashTreeAttention:
    """Makes one call of FlashAttention for all branches. It needs CUDA and 16 bits."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self.key_nodes = upload(np.concatenate([branch.path for branch in tree.branches]), device)
        query_counts = [branch.size for branch in tree.branches]
        key_counts = [len(branch.path) for branch in tree.branches]
        self._query_starts = upload(np.cumsum([0, *query_counts], dtype=np.int32), device)
        self._key_starts = upload(np.cumsum([0, *key_counts], dtype=np.int32), device)
        self._most_queries = max(query_counts)
        self._most_keys = max(key_counts)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        limits = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        output, *_ = torch.ops.aten._flash_attention_forward(
            query,
            key,
            value,
            self._query_starts,
            self._key_starts,
            self._most_queries,
            self._most_keys,
            0.0,  # dropout
            True,  # causal. That aligns the last query with the last key, so a branch sees all its ancestors
            False,  # no debug mask
            scale=scale,
            **limits,
        )
        return output


@dataclass
class _BranchTile:
    """Holds neighbouring branches that share one call of SDPA."""

    branches: list[Branch]

    @property
    def query_count(self) -> int:
        return sum(branch.size for branch in self.branches)

    @property
    def key_nodes(self) -> np.ndarray:
        """In depth-first order, the ancestors of the first branch include those of the others."""
        first, last = self.branches[0], self.branches[-1]
        return np.concatenate([first.path, np.arange(first.last_node + 1, last.last_node + 1)])

    @property
    def is_one_sequence(self) -> bool:
        return len(self.branches) == 1 and self.branches[0].ancestors == 0


class SdpaTreeAttention:
    """Makes one call of SDPA for each tile of branches. It works on any device."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._tiles: list[_BranchTile] = []
        for branch in tree.branches:
            if not self._tiles or branch.last_node - self._tiles[-1].branches[0].first_node >= TILE_QUERIES:
                self._tiles.append(_BranchTile([]))
            self._tiles[-1].branches.append(branch)

        key_nodes = [tile.key_nodes for tile in self._tiles]
        self.key_nodes = upload(np.concatenate(key_nodes), device)
        self._query_counts = [tile.query_count for tile in self._tiles]
        self._key_counts = [len(nodes) for nodes in key_nodes]
        self._ends = upload(tree.ends, device)
        self._positions = upload(tree.positions, device)
        self._masks: dict[int | None, list[Tensor | None]] = {}  # by window. All layers with that window share them

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """The inputs and the result are [nodes, heads, head size]."""
        if window not in self._masks:
            self._masks[window] = self._make_masks(window, query.dtype)
        if key.is_cuda:  # its kernel for masks cannot share keys among heads
            queries_per_key = query.shape[1] // key.shape[1]
            key = key.repeat_interleave(queries_per_key, 1)
            value = value.repeat_interleave(queries_per_key, 1)

        queries = query.split(self._query_counts)
        keys = key.split(self._key_counts)
        values = value.split(self._key_counts)
        outputs = []
        for tile_query, tile_key, tile_value, mask in zip(queries, keys, values, self._masks[window], strict=True):
            output = nn.functional.scaled_dot_product_attention(
                _heads_first(tile_query),
                _heads_first(tile_key),
                _heads_first(tile_value),
                mask,
                is_causal=mask is None,
                scale=scale,
                enable_gqa=query.shape[1] != key.shape[1],
            )
            outputs.append(_nodes_first(output))
        return torch.cat(outputs)

    def _make_masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor | None]:
        """The masks are additive, since SDPA would convert a boolean one, and keep the result, in every layer."""
        masks: list[Tensor | None] = []
        for tile, key_nodes in zip(self._tiles, self.key_nodes.split(self._key_counts), strict=True):
            fits_window = not window or tile.query_count <= window
            if tile.is_one_sequence and fits_window:
                masks.append(None)  # plain causal attention is right
                continue
            query_nodes = key_nodes[-tile.query_count :, None]
            is_hidden = (query_nodes < key_nodes) | (query_nodes >= self._ends[key_nodes])  # the key is no ancestor
            if window:
                is_hidden |= self._positions[query_nodes] - self._positions[key_nodes] >= window
            masks.append(torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf))
        return masks


def _heads_first(states: Tensor) -> Tensor:
    """Turns [nodes, heads, head size] into [1, heads, nodes, head size]."""
    return states.transpose(0, 1)[None]


def _nodes_first(states: Tensor) -> Tensor:
    """Turns [1, heads, nodes, head size] into [nodes, heads, head size]."""
    return states.squeeze(0).transpose(0, 1)


def _tree_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, nodes, head size]
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    tree: FlashTreeAttention | SdpaTreeAttention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers calls this in every layer, and passes on the `tree` that the policy gave the model."""
    query, key, value = _nodes_first(query), _nodes_first(key), _nodes_first(value)
    if len(tree.key_nodes) > len(key):  # they are copied through fp32, in which the copies' gradients are then summed
        key = key.float().index_select(0, tree.key_nodes).to(key.dtype)
        value = value.float().index_select(0, tree.key_nodes).to(value.dtype)
    return tree.attend(query, key, value, scaling, sliding_window)[None], None


# A compiled block stops at attention, so that no graph depends on a tree's shape.
AttentionInterface.register(TREE_ATTENTION, torch.compiler.disable(_tree_attention))
