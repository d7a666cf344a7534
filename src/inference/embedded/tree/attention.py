"""Attention over a preallocated pool of keys and values, in which each token has a slot."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

POOLED = "tercet_pooled"
TILE = 8  # rows that decode against one copy of the keys. Neighbours are of one group, and share its prompt


class Tiles(NamedTuple):
    """Tokens of a pass that attend in one call."""

    queries: Tensor  # [tiles, queries], their places in the pass
    keys: Tensor  # [tiles, keys], slots
    ages: Tensor  # [tiles, queries, keys], how many positions back a key lies; negative if it is not to be seen


def prefill_tiles(first: int, count: int, path: list[int], device: torch.device) -> Tiles:
    """For the last `count` tokens of a path, which the pass holds from `first` on."""
    positions = torch.arange(len(path), device=device)
    queries = torch.arange(first, first + count, device=device)
    return Tiles(queries[None], torch.tensor([path], device=device), (positions[-count:, None] - positions)[None])


def decode_tiles(first: int, paths: list[np.ndarray], device: torch.device, round_up: bool) -> Tiles:
    """For the last token of each path. They are sorted, so a slot that a row shares is in the row before."""
    tile = min(TILE, len(paths))
    rows = np.arange(-(-len(paths) // tile) * tile).clip(max=len(paths) - 1).reshape(-1, tile)
    lengths = np.array([len(path) for path in paths])
    padded = np.zeros((len(paths), lengths.max()), dtype=np.int64)
    padded[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(paths)
    slots = padded[rows]  # [tiles, rows, positions]
    new = (slots > 0) & (np.diff(slots, axis=1, prepend=0) != 0)
    counts = new.sum((1, 2))
    width = power_of_two(int(counts.max())) if round_up else counts.max()
    found = np.zeros((2, len(rows), width), dtype=np.int64)
    found[:, np.arange(width) < counts[:, None]] = slots[new], new.nonzero()[2]

    keys, positions = torch.as_tensor(found, device=device)[:, :, None]
    seen = torch.as_tensor(slots, device=device).gather(2, positions.expand(-1, tile, -1)) == keys
    ages = torch.as_tensor(lengths[rows, None] - 1, device=device) - positions
    return Tiles(torch.as_tensor(first + rows, device=device), keys[:, 0], ages.where(seen, -1))


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Pool:
    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.layers: dict[nn.Module, list[Tensor]] = {}  # keys and values, [slots, heads, size]

    def store(self, layer: nn.Module, slots: Tensor, *parts: Tensor) -> list[Tensor]:
        if layer not in self.layers:
            self.layers[layer] = [part.new_zeros(self.slots + 1, *part.shape[1:]) for part in parts]
        return [whole.index_copy_(0, slots, part) for whole, part in zip(self.layers[layer], parts, strict=True)]

    @property
    def slot_bytes(self) -> int:
        return sum(whole[0].nbytes for pair in self.layers.values() for whole in pair)


class Pass:
    """What attention needs to know of one forward pass."""

    def __init__(self, pool: Pool, slots: Tensor, tiles: list[Tiles]) -> None:
        self._pool, self._slots, self._tiles = pool, slots, tiles
        self._masks: dict[tuple[int | None, int], list[Tensor]] = {}

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        stored = self._pool.store(layer, self._slots, key, value)
        shared, sharing = key.shape[1], query.shape[1] // key.shape[1]
        if (window, sharing) not in self._masks:
            self._masks[window, sharing] = [_mask(each.ages, window, sharing, query.dtype) for each in self._tiles]
        outputs = []
        for tiles, mask in zip(self._tiles, self._masks[window, sharing], strict=True):
            k, v = (_take(whole, tiles.keys).transpose(1, 2) for whole in stored)
            # Heads that share keys are treated as several queries, which spares a copy of the keys for each.
            q = _take(query, tiles.queries).unflatten(2, (shared, sharing)).transpose(1, 2).flatten(2, 3)
            output = nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
            outputs.append(output.unflatten(2, (-1, sharing)).transpose(1, 2).reshape(-1, query.shape[1], v.shape[3]))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[: len(query)]


def _take(rows: Tensor, index: Tensor) -> Tensor:
    return rows.index_select(0, index.flatten()).unflatten(0, index.shape)


def _mask(ages: Tensor, window: int | None, sharing: int, dtype: torch.dtype) -> Tensor:
    hidden = (ages < 0) | (ages >= window) if window else ages < 0
    mask = torch.zeros_like(ages, dtype=dtype).masked_fill_(hidden, -torch.inf)
    return mask[:, :, None].expand(-1, -1, sharing, -1).flatten(1, 2)[:, None]


def _pooled_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, size]
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    this_pass: Pass,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return this_pass.attend(module, query, key, value, scaling, sliding_window)[None], None


AttentionInterface.register(POOLED, _pooled_attention)
