"""Keeps transformers' KV cache for a batch whose rows come and go.

Rows are padded on the left, so all of them write the same column and transformers' masks stay right,
sliding windows included. Recurrent layers keep one state for each row.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

SPARE_COLUMNS = 64
RECURRENT_STATES = ("conv_states", "recurrent_states")  # attributes of a layer, each a dict of [rows, ...] tensors


class CacheRow(NamedTuple):
    """Where the keys and values of one request are."""

    cache: DynamicCache
    row: int


class _GrowingLayer(DynamicLayer):
    """Keeps spare columns, so that a decoding step writes one token instead of copying them all."""

    # Each is [rows, heads, tokens, head size]. The keys and the values are views of the start of their buffers.
    keys: Tensor
    values: Tensor
    key_buffer: Tensor
    value_buffer: Tensor
    buffer_columns = 0

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            return super().update(keys, values, *args, **kwargs)
        start = self.keys.shape[2]
        end = start + keys.shape[2]
        if end > self.buffer_columns:
            self.buffer_columns = end + SPARE_COLUMNS
            padding = (0, 0, 0, self.buffer_columns - start)
            self.key_buffer = torch.nn.functional.pad(self.keys, padding)
            self.value_buffer = torch.nn.functional.pad(self.values, padding)
        self.key_buffer[:, :, start:end] = keys
        self.value_buffer[:, :, start:end] = values
        self.keys = self.key_buffer[:, :, :end]
        self.values = self.value_buffer[:, :, :end]
        return self.keys, self.values


def new_cache(model_config: Any) -> DynamicCache:
    cache = DynamicCache(config=model_config)
    attention_layers = (DynamicLayer, DynamicSlidingWindowLayer)
    cache.layers = [_GrowingLayer() if type(layer) in attention_layers else layer for layer in cache.layers]
    return cache


def gather_rows(sources: Sequence[CacheRow], lengths: Sequence[int]) -> DynamicCache:
    """Returns a new cache that holds these rows, each with that many tokens. The old caches are left as they are."""
    width = max(lengths)
    gathered = copy.copy(sources[0].cache)
    gathered.layers = [copy.copy(layer) for layer in gathered.layers]
    for index, layer in enumerate(gathered.layers):
        layer_rows = [(source.cache.layers[index], source.row) for source in sources]
        if _has_keys(layer):
            layer.key_buffer = _left_padded([old.keys[row] for old, row in layer_rows], lengths)
            layer.value_buffer = _left_padded([old.values[row] for old, row in layer_rows], lengths)
            layer.buffer_columns = width + SPARE_COLUMNS
            layer.keys = layer.key_buffer[:, :, :width]
            layer.values = layer.value_buffer[:, :, :width]
        for attribute in RECURRENT_STATES:
            if getattr(layer, attribute, None):
                setattr(layer, attribute, _stacked_states(layer_rows, attribute))
    return gathered


def size_in_bytes(cache: DynamicCache) -> tuple[int, int]:
    """Measures a cache of one row. Returns the bytes of each token, and the bytes that a row of any length adds."""
    token_bytes = 0
    state_bytes = 0
    for layer in cache.layers:
        if _has_keys(layer):
            token_bytes += (layer.keys.nbytes + layer.values.nbytes) // layer.keys.shape[2]
        for attribute in RECURRENT_STATES:
            states = getattr(layer, attribute, {}).values()
            state_bytes += sum(state.nbytes for state in states if state is not None)
    return token_bytes, state_bytes + SPARE_COLUMNS * token_bytes


def _has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None


def _left_padded(rows: Sequence[Tensor], lengths: Sequence[int]) -> Tensor:
    """Stacks rows of [heads, tokens, head size] so that they all end in one column, before the spare ones."""
    heads, _, head_size = rows[0].shape
    width = max(lengths)
    buffer = rows[0].new_zeros(len(rows), heads, width + SPARE_COLUMNS, head_size)
    for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        buffer[index, :, width - length : width] = row[:, -length:]
    return buffer


def _stacked_states(layer_rows: Sequence[tuple[Any, int]], attribute: str) -> dict[Any, Tensor | None]:
    first_layer, _ = layer_rows[0]
    stacked = dict(getattr(first_layer, attribute))
    for key, state in stacked.items():
        if state is not None:
            stacked[key] = torch.stack([getattr(layer, attribute)[key][row] for layer, row in layer_rows])
    return stacked
