"""Runs the requests as one prefix tree: a token that several of them share, now or later, is computed once."""

from collections import ChainMap
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from inference.embedded.lora import Adapter, AdapterLayers
from inference.embedded.request import Request
from inference.embedded.tree.attention import ATTENTION_NAME, KvCache, PassAttention
from inference.embedded.tree.cuda_graphs import GraphCache
from inference.embedded.tree.prefix_cache import PrefixCache
from inference.embedded.tree.tiles import Tiles, decode_tiles, next_power_of_two, prefill_tiles
from rl_core.sizes import PREFILL_TOKENS
from rl_torch.layers import set_text_attention
from rl_torch.vision import NoVision, Stretch

CHUNK_TOKENS = 256  # of a prompt, that attend in one call


class _NewPositions(NamedTuple):
    """The positions of a request that go through the model."""

    request: Request
    start: int
    end: int


class TreeRunner:
    """Packs chunks of prompts, and the newest token of every request, into forward passes without padding."""

    def __init__(
        self,
        model: Any,
        cache_bytes: int,
        max_seq_len: int,
        graphs: GraphCache | None = None,
        vision: NoVision | None = None,
    ) -> None:
        set_text_attention(model, ATTENTION_NAME)
        self.model = model
        self.adapters = AdapterLayers(model)
        self._vision = vision or NoVision()
        self._paths: dict[Request, list[int]] = {}  # the slots that hold each admitted request's tokens
        self._graphs = graphs
        self._allocate_cache(slots=2)  # to see how large a slot is
        self._slots = max(cache_bytes // self._kv_cache.bytes_per_slot, max_seq_len)
        self.restore_cache()

    def drop_cache(self) -> None:
        self._kv_cache = KvCache(0)
        if self._graphs:  # they point into the cache and the weights
            self._graphs.clear()

    def restore_cache(self) -> None:
        self._allocate_cache(self._slots)

    def admit(self, request: Request) -> bool:
        reserved = sum(admitted.max_length - len(path) for admitted, path in self._paths.items())
        needed = self._prefix_cache.slots_needed(request.cache_root, request.prompt_ids) + request.max_tokens
        if needed > self._prefix_cache.free_slots - reserved:
            return False
        request.position_shift = self._vision.position_shift(request.prompt_ids, request.images.__getitem__)
        self._paths[request] = []
        self._prefix_cache.extend(request.cache_root, self._paths[request], request.prompt_ids)
        return True

    def release(self, request: Request) -> None:
        self._prefix_cache.release(self._paths.pop(request))

    def next_token_logits(self, requests: list[Request]) -> tuple[Tensor, list[int]]:
        chunks = []
        for request in requests:
            self._prefix_cache.extend(request.cache_root, self._paths[request], request.sampled_ids[-1:])
            chunks += self._claim_uncomputed(request)
        *earlier_passes, last_pass = _split_into_passes(chunks)
        for pass_chunks in earlier_passes:
            self._run_pass(pass_chunks, [])

        # The last token always runs, since its logits are not kept. Requests that are alike so far share a row.
        last_slots = [self._paths[request][-1] for request in requests]
        one_for_each_slot = dict(zip(last_slots, requests, strict=True)).values()
        rows = sorted(one_for_each_slot, key=self._paths.__getitem__)
        row_of_slot = {self._paths[request][-1]: row for row, request in enumerate(rows)}
        for slot in row_of_slot:
            self._prefix_cache.computed[slot] = True
        logits = self._run_pass(last_pass, rows)
        return logits, [row_of_slot[slot] for slot in last_slots]

    @torch.inference_mode()
    def _allocate_cache(self, slots: int) -> None:
        """Makes an empty KV cache, and runs one token so that every layer allocates its part."""
        self._kv_cache = KvCache(slots)
        self._prefix_cache = PrefixCache(slots)
        request = Request([0], adapter=None, max_tokens=1)
        self.admit(request)
        graphs, self._graphs = self._graphs, None  # no graph may capture the pass that allocates
        self.next_token_logits([request])
        self._graphs = graphs
        self.release(request)

    def _claim_uncomputed(self, request: Request) -> list[_NewPositions]:
        """Returns, in chunks, the tokens before the last that no pass has computed.

        They count as computed from now on, so that no other request of this step runs them too.
        """
        path = self._paths[request]
        computed = self._prefix_cache.computed
        end = len(path) - 1
        start = end
        while start > 0 and not computed[path[start - 1]]:
            start -= 1
            computed[path[start]] = True
        return [
            _NewPositions(request, first, min(first + CHUNK_TOKENS, end)) for first in range(start, end, CHUNK_TOKENS)
        ]

    def _run_pass(self, chunks: list[_NewPositions], rows: list[Request]) -> Tensor:
        """Runs chunks of prompts, and then the last token of each row, in one pass. Returns the rows' logits."""
        graphs = None if chunks else self._graphs  # prefill has too many shapes for graphs
        if graphs:  # repeating the last row leaves few shapes to capture
            padding = next_power_of_two(len(rows)) - len(rows)
            rows = rows + [rows[-1]] * padding
        tiles = self._tiles(chunks, rows, round_up=graphs is not None)
        spans = chunks + [_NewPositions(row, row.length - 1, row.length) for row in rows]
        adapters = tuple(sorted({span.request.adapter for span in spans}, key=id))

        # A graph is given nothing but a flat list of tensors.
        inputs = [self._token_table(spans, adapters)]
        for each in tiles:
            inputs.extend(each)
        logits_to_keep = max(len(rows), 1)  # to transformers, 0 means all
        forward = partial(self._forward, adapters, logits_to_keep)
        if graphs:
            return graphs.run(adapters, forward, inputs)
        if not chunks:  # an image is never a request's last token
            return forward(*inputs)
        stretches = (Stretch(request.prompt_ids + request.sampled_ids, start, end) for request, start, end in spans)
        images = ChainMap(*(span.request.images for span in spans))
        with self._vision.seeing(stretches, images.__getitem__):
            return forward(*inputs)

    def _tiles(self, chunks: list[_NewPositions], rows: list[Request], round_up: bool) -> list[Tiles]:
        device = self.model.device
        tiles = []
        first_query = 0
        for request, start, end in chunks:
            tiles.append(prefill_tiles(first_query, end - start, self._paths[request][:end], device))
            first_query += end - start
        if rows:
            paths = [np.array(self._paths[row]) for row in rows]
            tiles.append(decode_tiles(first_query, paths, device, round_up))
        return tiles

    def _token_table(self, spans: list[_NewPositions], adapters: tuple[Adapter | None, ...]) -> Tensor:
        """Returns each token's id, position, slot and adapter, as [tokens, 4], so that one copy takes them all."""
        table = []
        for request, start, end in spans:
            adapter_index = adapters.index(request.adapter)
            for position, slot in enumerate(self._paths[request][start:end], start + request.position_shift):
                table.append((self._prefix_cache.token_in(slot), position, slot, adapter_index))
        return torch.tensor(table, device=self.model.device)

    def _forward(
        self, adapters: tuple[Adapter | None, ...], logits_to_keep: int, token_table: Tensor, *tile_tensors: Tensor
    ) -> Tensor:
        """Calls the model. A CUDA graph may capture this, so whatever differs between passes must be an argument."""
        ids, positions, slots, adapter_of_token = token_table.T.contiguous()
        fields = len(Tiles._fields)
        tiles = [Tiles(*tile_tensors[first : first + fields]) for first in range(0, len(tile_tensors), fields)]
        self.adapters.activate(adapters, adapter_of_token)
        output = self.model(
            input_ids=ids[None],
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=logits_to_keep,
            pass_attention=PassAttention(self._kv_cache, slots, tiles),
        )
        return output.logits[0]


def _split_into_passes(chunks: list[_NewPositions]) -> list[list[_NewPositions]]:
    """Returns the chunks in order, in passes of at most PREFILL_TOKENS. There is always at least one pass."""
    passes: list[list[_NewPositions]] = [[]]
    tokens_in_pass = 0
    for chunk in chunks:
        tokens = chunk.end - chunk.start
        if tokens_in_pass + tokens > PREFILL_TOKENS:
            passes.append([])
            tokens_in_pass = 0
        passes[-1].append(chunk)
        tokens_in_pass += tokens
    return passes
