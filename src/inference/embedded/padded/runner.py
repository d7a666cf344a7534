"""Runs each request as a padded row of transformers' KV cache, for models that cannot take a prefix tree."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inference.embedded.lora import AdapterLayers
from inference.embedded.padded.kv_cache import CacheRow, gather_rows, new_cache, size_in_bytes
from inference.embedded.request import Request
from rl_torch.vision import NoVision, Stretch

PREFILLS_KEPT = 8  # for the rollouts of a group that arrive, or fit, a little later than the first


class _Prefill(NamedTuple):
    cache: Any  # of one row
    logits: Tensor  # [1, vocabulary], after the prompt


class PaddedRunner:
    """Prefills each new prompt alone, and then decodes all requests as one left-padded batch."""

    def __init__(self, model: Any, cache_bytes: int, vision: NoVision | None = None) -> None:
        self._vision = vision or NoVision()
        self.model = model
        self.adapters = AdapterLayers(model)
        self._cache_bytes = cache_bytes
        self._admitted: set[Request] = set()
        self._cache_rows: dict[Request, CacheRow] = {}  # of the admitted requests that have been prefilled
        self._last_decoded: list[Request] = []
        self._prefills: OrderedDict[Hashable, _Prefill] = OrderedDict()
        trial = self._prefill(Request([0, 0], adapter=None, max_tokens=1))
        self._token_bytes, self._row_bytes = size_in_bytes(trial.cache)

    def admit(self, request: Request) -> bool:
        """Always admits a request that would run alone, so that the engine cannot stall."""
        if self._admitted and self._peak_bytes([*self._admitted, request]) > self._cache_bytes:
            return False
        request.position_shift = self._vision.position_shift(request.prompt_ids, request.images.__getitem__)
        self._admitted.add(request)
        return True

    def release(self, request: Request) -> None:
        self._admitted.remove(request)
        self._cache_rows.pop(request, None)

    def drop_cache(self) -> None:
        self._prefills.clear()

    def restore_cache(self) -> None:
        """Does nothing, since this cache grows with its requests."""

    def next_token_logits(self, requests: list[Request]) -> tuple[Tensor, list[int]]:
        decoding = [request for request in requests if request in self._cache_rows]
        new = [request for request in requests if request not in self._cache_rows]
        logits = []
        if decoding:
            logits.append(self._decode(decoding))
        for request in new:
            prefill = self._prefill(request)
            self._cache_rows[request] = CacheRow(prefill.cache, 0)
            logits.append(prefill.logits)
        row_of = {request: row for row, request in enumerate(decoding + new)}
        return torch.cat(logits), [row_of[request] for request in requests]

    def _peak_bytes(self, requests: list[Request]) -> int:
        width = max(request.max_length for request in requests)
        rows = 2 * len(requests) + PREFILLS_KEPT  # while rows are rearranged, the old cache and the new both exist
        return rows * (width * self._token_bytes + self._row_bytes)

    @torch.inference_mode()
    def _prefill(self, request: Request) -> _Prefill:
        key = (request.cache_root, tuple(request.prompt_ids))
        if key not in self._prefills:
            self.adapters.activate([request.adapter], None)
            cache = new_cache(self.model.config)
            ids = torch.tensor([request.prompt_ids], device=self.model.device)
            with self._vision.seeing([Stretch(request.prompt_ids, 0, ids.shape[1])], request.images.__getitem__):
                logits = self.model(input_ids=ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
            self._prefills[key] = _Prefill(cache, logits[:, -1])
            if len(self._prefills) > PREFILLS_KEPT:
                self._prefills.popitem(last=False)
        return self._prefills[key]

    def _decode(self, requests: list[Request]) -> Tensor:
        """Runs the newest token of each request, and returns the logits as [requests, vocabulary]."""
        device = self.model.device
        cached_lengths = [request.length - 1 for request in requests]  # the newest token is not in the cache yet
        cache = self._cache_of(requests, cached_lengths)

        adapters = list({request.adapter for request in requests})
        adapter_of_token = torch.tensor([adapters.index(request.adapter) for request in requests], device=device)
        self.adapters.activate(adapters, adapter_of_token)

        positions = torch.tensor(cached_lengths, device=device)[:, None]  # [requests, 1]
        distance_from_end = torch.arange(max(cached_lengths), -1, -1, device=device)  # [columns]
        shifts = torch.tensor([[request.position_shift] for request in requests], device=device)
        output = self.model(
            input_ids=torch.tensor([request.sampled_ids[-1:] for request in requests], device=device),
            position_ids=positions + shifts,
            attention_mask=distance_from_end <= positions,  # false for the padding on the left
            past_key_values=cache,
            use_cache=True,
        )
        return output.logits[:, -1]

    def _cache_of(self, requests: list[Request], cached_lengths: list[int]) -> Any:
        """Returns a cache with one row for each request. It is rebuilt only when a request has come or gone."""
        if requests != self._last_decoded:
            cache = gather_rows([self._cache_rows[request] for request in requests], cached_lengths)
            for row, request in enumerate(requests):
                self._cache_rows[request] = CacheRow(cache, row)
            self._last_decoded = requests
        return self._cache_rows[requests[0]].cache
