"""Runs the requests as one prefix tree: a token that several of them share, now or later, is computed once."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from inference.embedded.lora import Adapter, AdapterLayers
from inference.embedded.request import Request
from inference.embedded.tree.attention import POOLED, Pass, Pool, Tiles, decode_tiles, power_of_two, prefill_tiles
from inference.embedded.tree.cuda_graphs import Graphs
from inference.embedded.tree.prefix_cache import Prefixes
from rl_core.sizes import PREFILL_TOKENS

PIECE = 256  # tokens of a prompt that attend in one call


class _Span(NamedTuple):
    """Positions of a request that go through the model."""

    request: Request
    start: int
    end: int


class TreeRunner:
    def __init__(self, model: Any, cache_bytes: int, max_seq_len: int, graphs: Graphs | None = None) -> None:
        model.set_attn_implementation(POOLED)
        self.model, self.adapters = model, AdapterLayers(model)
        self._paths: dict[Request, list[int]] = {}
        self._graphs: Graphs | None = None
        self._allocate(2)  # to see how large a slot is
        self._allocate(max(cache_bytes // self._pool.slot_bytes, max_seq_len))
        self._graphs = graphs

    def admit(self, request: Request) -> bool:
        promised = sum(each.max_tokens - len(path) + len(each.prompt_ids) for each, path in self._paths.items())
        if (
            self._prefixes.cost(request.cache_root, request.prompt_ids) + request.max_tokens
            > self._prefixes.room - promised
        ):
            return False
        self._prefixes.extend(request.cache_root, self._paths.setdefault(request, []), request.prompt_ids)
        return True

    def release(self, request: Request) -> None:
        self._prefixes.release(self._paths.pop(request))

    def logits(self, requests: list[Request]) -> tuple[Tensor, list[int]]:
        passes: list[list[_Span]] = [[]]
        for request in requests:
            self._prefixes.extend(request.cache_root, self._paths[request], request.sampled_ids[-1:])
            for piece in self._unseen(request):
                if sum(each.end - each.start for each in [*passes[-1], piece]) > PREFILL_TOKENS:
                    passes.append([])
                passes[-1].append(piece)
        for pieces in passes[:-1]:
            self._run(pieces, [])
        # The last token always runs, since its logits are not kept. Requests that are alike so far share a row.
        rows = sorted({self._paths[each][-1]: each for each in requests}.values(), key=self._paths.__getitem__)
        row_of = {self._paths[request][-1]: row for row, request in enumerate(rows)}
        for slot in row_of:
            self._prefixes.computed[slot] = True
        return self._run(passes[-1], rows), [row_of[self._paths[request][-1]] for request in requests]

    @torch.inference_mode()
    def _allocate(self, slots: int) -> None:
        self._pool, self._prefixes = Pool(slots), Prefixes(slots)
        self.admit(request := Request([0], None, 1))
        self.logits([request])
        self.release(request)

    def _unseen(self, request: Request) -> list[_Span]:
        """The tokens before the last that no pass has computed, or is about to."""
        path, computed = self._paths[request], self._prefixes.computed
        start = end = len(path) - 1
        while start and not computed[path[start - 1]]:
            start -= 1
            computed[path[start]] = True
        return [_Span(request, at, min(at + PIECE, end)) for at in range(start, end, PIECE)]

    def _run(self, pieces: list[_Span], rows: list[Request]) -> Tensor:
        """One forward pass, over pieces of prompts and then the last token of each row. Returns the rows' logits."""
        device, graphs = self.model.device, None if pieces else self._graphs
        if graphs:  # few shapes, by repeating a row
            rows = rows + rows[-1:] * (power_of_two(len(rows)) - len(rows))
        tiles, first = [], 0
        for request, start, end in pieces:
            tiles.append(prefill_tiles(first, end - start, self._paths[request][:end], device))
            first += end - start
        if rows:
            tiles.append(decode_tiles(first, [np.array(self._paths[row]) for row in rows], device, bool(graphs)))
        spans = pieces + [_Span(row, row.length - 1, row.length) for row in rows]
        adapters = tuple(sorted({span.request.adapter for span in spans}, key=id))
        tokens = [
            (self._prefixes.token(slot), position, slot, adapters.index(request.adapter))
            for request, start, end in spans
            for position, slot in enumerate(self._paths[request][start:end], start)
        ]
        forward = partial(self._forward, adapters, max(len(rows), 1))
        inputs = [torch.tensor(tokens, device=device), *(tensor for each in tiles for tensor in each)]
        return graphs.run(adapters, forward, inputs) if graphs else forward(*inputs)

    def _forward(self, adapters: tuple[Adapter | None, ...], rows: int, tokens: Tensor, *parts: Tensor) -> Tensor:
        ids, positions, slots, owners = tokens.T.contiguous()
        self.adapters.activate(adapters, owners)
        this_pass = Pass(self._pool, slots, [Tiles(*parts[at : at + 3]) for at in range(0, len(parts), 3)])
        return self.model(
            input_ids=ids[None], position_ids=positions[None], use_cache=False, logits_to_keep=rows, this_pass=this_pass
        ).logits[0]
