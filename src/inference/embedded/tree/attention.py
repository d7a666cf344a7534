"""Replaces transformers' attention with one over a preallocated KV cache, in which each token has a slot."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from inference.embedded.tree.tiles import Tiles

ATTENTION_NAME = "tercet_pooled"  # under which transformers knows this implementation


class LayerCache(NamedTuple):
    keys: Tensor  # [slots, key-value heads, head size]
    values: Tensor


class KvCache:
    """Holds keys and values by slot. A layer's tensors are made when its first pass shows their shape."""

    def __init__(self, slots: int) -> None:
        self._slots = slots + 1  # slot 0 is for padding
        self._layers: dict[nn.Module, LayerCache] = {}

    def store(self, layer: nn.Module, slots: Tensor, keys: Tensor, values: Tensor) -> LayerCache:
        """Writes keys and values into their slots, and returns all that the layer has cached."""
        if layer not in self._layers:
            self._layers[layer] = LayerCache(
                keys.new_zeros(self._slots, *keys.shape[1:]),
                values.new_zeros(self._slots, *values.shape[1:]),
            )
        cached = self._layers[layer]
        cached.keys.index_copy_(0, slots, keys)
        cached.values.index_copy_(0, slots, values)
        return cached

    @property
    def bytes_per_slot(self) -> int:
        return sum(cached.keys[0].nbytes + cached.values[0].nbytes for cached in self._layers.values())


class PassAttention:
    """Computes attention for every layer of one forward pass. Layers of the same kind share their masks."""

    def __init__(self, kv_cache: KvCache, slots: Tensor, tiles: list[Tiles]) -> None:
        self._kv_cache = kv_cache
        self._slots = slots  # [tokens], where the pass writes its keys and values
        self._tiles = tiles
        self._masks: dict[tuple[int | None, int], list[Tensor]] = {}

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """Takes and returns tensors of [tokens, heads, head size]."""
        cached = self._kv_cache.store(layer, self._slots, key, value)
        heads_per_key = query.shape[1] // key.shape[1]
        mask_kind = (window, heads_per_key)
        if mask_kind not in self._masks:
            self._masks[mask_kind] = [_mask(each.distances, window, heads_per_key, query.dtype) for each in self._tiles]

        outputs = []
        for tiles, mask in zip(self._tiles, self._masks[mask_kind], strict=True):
            outputs.append(_attend_in_tiles(query, cached, tiles, mask, scale))
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return output[: len(query)]  # without the rows that only fill the last tile


def _attend_in_tiles(query: Tensor, cached: LayerCache, tiles: Tiles, mask: Tensor, scale: float | None) -> Tensor:
    heads = query.shape[1]
    key_value_heads = cached.keys.shape[1]
    heads_per_key = heads // key_value_heads
    keys = _take(cached.keys, tiles.key_slots).transpose(1, 2)  # [tiles, key-value heads, keys, head size]
    values = _take(cached.values, tiles.key_slots).transpose(1, 2)

    # Heads that share keys are treated as several queries, which spares a copy of the keys for each.
    queries = _take(query, tiles.queries).unflatten(2, (key_value_heads, heads_per_key))
    queries = queries.transpose(1, 2).flatten(2, 3)  # [tiles, key-value heads, queries * heads per key, head size]
    output = nn.functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)

    output = output.unflatten(2, (-1, heads_per_key)).transpose(1, 2)
    return output.reshape(-1, heads, values.shape[3])  # [tiles * queries, heads, head size]


def _take(rows: Tensor, index: Tensor) -> Tensor:
    """Returns `rows[index]`."""
    return rows.index_select(0, index.flatten()).unflatten(0, index.shape)


def _mask(distances: Tensor, window: int | None, heads_per_key: int, dtype: torch.dtype) -> Tensor:
    """Returns what is added to the attention logits, as [tiles, 1, queries * heads per key, keys]."""
    masked = distances < 0
    if window:
        masked = masked | (distances >= window)
    mask = torch.zeros_like(distances, dtype=dtype).masked_fill_(masked, -torch.inf)
    for_each_head = mask[:, :, None].expand(-1, -1, heads_per_key, -1)
    return for_each_head.flatten(1, 2)[:, None]


def _attention_for_transformers(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    pass_attention: PassAttention,  # transformers hands down the keyword arguments of the model's call
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query = query[0].transpose(0, 1)
    key = key[0].transpose(0, 1)
    value = value[0].transpose(0, 1)
    output = pass_attention.attend(module, query, key, value, scaling, sliding_window)
    return output[None], None


AttentionInterface.register(ATTENTION_NAME, _attention_for_transformers)
