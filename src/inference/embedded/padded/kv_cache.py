"""The model's memory of a batch whose rows come and go.

Rows are padded on the left, so all of them write the same column and transformers' own masks stay right,
sliding windows included. Recurrent layers keep one state a row.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

SPARE_COLUMNS = 64
STATES = ("conv_states", "recurrent_states")


class _GrowingLayer(DynamicLayer):
    """Keeps spare columns, so that a decoding step writes one token instead of copying them all."""

    _room: tuple[Tensor, Tensor] | None = None
    keys: Tensor
    values: Tensor

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            return super().update(keys, values, *args, **kwargs)
        start, end = self.keys.shape[2], self.keys.shape[2] + keys.shape[2]
        if self._room is None or end > self._room[0].shape[2]:
            spare = (0, 0, 0, end - start + SPARE_COLUMNS)
            self._room = torch.nn.functional.pad(self.keys, spare), torch.nn.functional.pad(self.values, spare)
        self._room[0][:, :, start:end], self._room[1][:, :, start:end] = keys, values
        self.keys, self.values = self._room[0][:, :, :end], self._room[1][:, :, :end]
        return self.keys, self.values


def new_cache(model_config: Any) -> DynamicCache:
    cache = DynamicCache(config=model_config)
    plain = (DynamicLayer, DynamicSlidingWindowLayer)
    cache.layers = [_GrowingLayer() if type(layer) in plain else layer for layer in cache.layers]
    return cache


def gather(rows: Sequence[tuple[DynamicCache, int, int]]) -> DynamicCache:
    """A new cache of the given (cache, row, length) rows. The old caches are left as they are."""
    width = max(length for _, _, length in rows)
    gathered = copy.copy(rows[0][0])
    gathered.layers = [copy.copy(layer) for layer in gathered.layers]
    for index, layer in enumerate(gathered.layers):
        sources = [(cache.layers[index], row, length) for cache, row, length in rows]
        if getattr(layer, "keys", None) is not None:
            layer._room = tuple(_left_padded(sources, name, width) for name in ("keys", "values"))
            layer.keys, layer.values = (room[:, :, :width] for room in layer._room)
        for name in STATES:
            if states := getattr(layer, name, None):
                stacked = {
                    slot: torch.stack([getattr(source, name)[slot][row] for source, row, _ in sources])
                    for slot, state in states.items()
                    if state is not None
                }
                setattr(layer, name, states | stacked)
    return gathered


def size_in_bytes(cache: DynamicCache) -> tuple[int, int]:
    """What a cache of one row takes: for each token, and whatever its length."""
    per_token = per_row = 0
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            per_token += (layer.keys.nbytes + layer.values.nbytes) // layer.keys.shape[2]
        states = [state for name in STATES for state in getattr(layer, name, {}).values()]
        per_row += sum(state.nbytes for state in states if state is not None)
    return per_token, per_row + SPARE_COLUMNS * per_token


def _left_padded(sources: Sequence[tuple[Any, int, int]], name: str, width: int) -> Tensor:
    like = getattr(sources[0][0], name)  # [rows, heads, tokens, size]
    room = like.new_zeros(len(sources), like.shape[1], width + SPARE_COLUMNS, like.shape[3])
    for target, (layer, row, length) in enumerate(sources):
        room[target, :, width - length : width] = getattr(layer, name)[row, :, -length:]
    return room
