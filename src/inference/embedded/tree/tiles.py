"""Works out which keys each token of a forward pass attends to, in a form that needs few calls of attention.

A request's path lists the slots of the KV cache that hold its tokens. A tile is some queries, with one copy of all the
keys that any of them sees. A chunk of a prompt is one tile. In decoding, a tile is several neighbouring requests.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

ROWS_PER_TILE = 8  # in decoding. Neighbouring rows are of one group, and share its prompt


class Tiles(NamedTuple):
    """Tiles of one shape, which attend in one call."""

    queries: Tensor  # [tiles, queries], each an index into the pass's tokens
    key_slots: Tensor  # [tiles, keys], each a slot of the KV cache
    distances: Tensor  # [tiles, queries, keys], how many positions back a key lies; negative if it must not be seen


def prefill_tiles(first_query: int, count: int, path: list[int], device: torch.device) -> Tiles:
    """Returns one tile for the last `count` tokens of a path, which the pass holds from index `first_query` on."""
    positions = torch.arange(len(path), device=device)
    queries = torch.arange(first_query, first_query + count, device=device)
    distances = positions[-count:, None] - positions
    return Tiles(queries[None], torch.tensor([path], device=device), distances[None])


def decode_tiles(first_query: int, paths: list[np.ndarray], device: torch.device, round_up: bool) -> Tiles:
    """Returns the tiles for the last token of each path, which the pass holds from index `first_query` on.

    The paths must be sorted. `round_up` pads the number of keys to a power of two, so that there are few shapes.
    """
    lengths = np.array([len(path) for path in paths])
    rows = _rows_of_tiles(len(paths))  # [tiles, rows]
    slots = _right_padded(paths, lengths)[rows]  # [tiles, rows, positions]
    distinct = torch.as_tensor(_distinct_keys(slots, round_up), device=device)
    key_slots, key_positions = distinct[:, :, None]  # each [tiles, 1, keys]

    # A row sees a key if its path has that very slot at the key's position.
    positions_for_each_row = key_positions.expand(-1, rows.shape[1], -1)
    row_slots = torch.as_tensor(slots, device=device).gather(2, positions_for_each_row)  # [tiles, rows, keys]
    visible = row_slots == key_slots

    query_positions = torch.as_tensor(lengths[rows, None] - 1, device=device)  # [tiles, rows, 1]
    distances = (query_positions - key_positions).where(visible, -1)
    queries = torch.as_tensor(first_query + rows, device=device)
    return Tiles(queries, key_slots[:, 0], distances)


def next_power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _rows_of_tiles(row_count: int) -> np.ndarray:
    """Returns the numbers of each tile's rows, as [tiles, rows]. The last row is repeated to fill the last tile."""
    rows_per_tile = min(ROWS_PER_TILE, row_count)
    tile_count = (row_count + rows_per_tile - 1) // rows_per_tile
    rows = np.arange(tile_count * rows_per_tile).clip(max=row_count - 1)
    return rows.reshape(tile_count, rows_per_tile)


def _right_padded(paths: list[np.ndarray], lengths: np.ndarray) -> np.ndarray:
    """Returns the paths as [paths, positions]. The padding is slot 0, which never holds a token."""
    padded = np.zeros((len(paths), lengths.max()), dtype=np.int64)
    within_path = np.arange(lengths.max()) < lengths[:, None]
    padded[within_path] = np.concatenate(paths)
    return padded


def _distinct_keys(slots: np.ndarray, round_up: bool) -> np.ndarray:
    """Lists each slot of a tile once. Returns the slots and their positions as [2, tiles, keys], padded with zeros.

    They are one array so that they go to the device in one copy.
    """
    # The rows are sorted, so a slot that a row shares with any earlier row is also in the row before it.
    differs_from_row_before = np.diff(slots, axis=1, prepend=0) != 0
    is_first_use = (slots > 0) & differs_from_row_before
    _, _, positions = is_first_use.nonzero()

    key_counts = is_first_use.sum((1, 2))  # [tiles]
    width = int(key_counts.max())
    if round_up:
        width = next_power_of_two(width)
    is_key = np.arange(width) < key_counts[:, None]  # [tiles, keys]
    distinct = np.zeros((2, len(slots), width), dtype=np.int64)
    distinct[:, is_key] = slots[is_first_use], positions
    return distinct
