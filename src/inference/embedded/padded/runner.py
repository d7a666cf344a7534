"""Runs each request as a padded row of transformers' own cache. For models that cannot take a prefix tree."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from inference.embedded.lora import AdapterLayers
from inference.embedded.padded.kv_cache import gather, new_cache, size_in_bytes
from inference.embedded.request import Request

PREFILLS_KEPT = 8  # for the rollouts of a group that arrive, or fit, a little later than the first


class RowRunner:
    def __init__(self, model: Any, cache_bytes: int) -> None:
        self.model, self.adapters, self._cache_bytes = model, AdapterLayers(model), cache_bytes
        self._places: dict[Request, tuple[Any, int] | None] = {}  # a cache, and the row in it
        self._rows: list[Request] = []  # of the latest decoding step
        self._prefills: OrderedDict[Any, tuple[Any, Tensor]] = OrderedDict()
        self._token_bytes, self._row_bytes = size_in_bytes(self._prefill(Request([0, 0], None, 1))[0])

    def admit(self, request: Request) -> bool:
        rows = [*self._places, request]
        width = max(len(row.prompt_ids) + row.max_tokens for row in rows)
        copies = 2 * len(rows) + PREFILLS_KEPT  # while rows are rearranged, the old cache and the new both exist
        if self._places and copies * (width * self._token_bytes + self._row_bytes) > self._cache_bytes:
            return False
        self._places[request] = None
        return True

    def release(self, request: Request) -> None:
        del self._places[request]

    def logits(self, requests: list[Request]) -> tuple[Tensor, list[int]]:
        begun = {request: place for request in requests if (place := self._places[request])}
        found, order = [self._decode(begun)] if begun else [], list(begun)
        for request in requests:
            if request not in begun:
                cache, logits = self._prefill(request)
                self._places[request] = cache, 0
                found.append(logits)
                order.append(request)
        return torch.cat(found), [order.index(request) for request in requests]

    @torch.inference_mode()
    def _prefill(self, request: Request) -> tuple[Any, Tensor]:
        key = (request.cache_root, tuple(request.prompt_ids))
        if key not in self._prefills:
            self.adapters.activate([request.adapter], None)
            cache = new_cache(self.model.config)
            ids = torch.tensor([request.prompt_ids], device=self.model.device)
            logits = self.model(input_ids=ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
            self._prefills[key] = cache, logits[:, -1]
            if len(self._prefills) > PREFILLS_KEPT:
                self._prefills.popitem(last=False)
        return self._prefills[key]

    def _decode(self, places: dict[Request, tuple[Any, int]]) -> Tensor:
        rows, device = list(places), self.model.device
        lengths = [row.length - 1 for row in rows]  # the newest token has not been through the model yet
        cache = places[rows[0]][0]
        if rows != self._rows:
            cache = gather([(*places[row], length) for row, length in zip(rows, lengths, strict=True)])
            self._rows = rows
            self._places |= {row: (cache, number) for number, row in enumerate(rows)}
        adapters = list({row.adapter for row in rows})
        self.adapters.activate(adapters, torch.tensor([adapters.index(row.adapter) for row in rows], device=device))
        positions = torch.tensor(lengths, device=device)[:, None]
        return self.model(
            input_ids=torch.tensor([row.sampled_ids[-1:] for row in rows], device=device),
            position_ids=positions,
            attention_mask=torch.arange(max(lengths), -1, -1, device=device) <= positions,
            past_key_values=cache,
            use_cache=True,
        ).logits[:, -1]
