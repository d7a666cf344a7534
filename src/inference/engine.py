"""Continuous batching: each step admits the requests that fit, decodes one token a row, and retires finished rows."""

import queue
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from inference.adapters import Adapter, Adapters
from inference.cache import gather, new_cache, size_in_bytes
from inference.sampler import sample

PREFILLS_KEPT = 8  # for the rollouts of a group that arrive, or fit, a little later than the first


@dataclass(eq=False)
class Request:
    prompt_ids: list[int]
    adapter: Adapter | None
    max_tokens: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    should_stop: Callable[[list[int]], bool] = lambda sampled_ids: False

    sampled_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: Future[str] = field(default_factory=Future)  # cancel it to withdraw the request

    def __post_init__(self) -> None:
        self.random = random.Random(self.seed)
        self.prefix = (self.adapter, tuple(self.prompt_ids))

    @property
    def cached_tokens(self) -> int:
        """The newest token has not been through the model yet."""
        return len(self.prompt_ids) + len(self.sampled_ids) - 1


class Engine:
    def __init__(self, model: Any, max_rows: int, cache_bytes: int) -> None:
        self.model = model
        self.adapters = Adapters(model)
        self._max_rows, self._cache_bytes = max_rows, cache_bytes
        self._inbox: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []  # the rows of `_cache`, those of one adapter together
        self._cache: Any = None
        self._prefills: OrderedDict[Any, tuple[Any, Tensor]] = OrderedDict()
        self._token_bytes, self._row_bytes = size_in_bytes(self._prefill(Request([0, 0], None, 1))[0])

    def submit(self, request: Request) -> None:
        """Safe from any thread."""
        self._inbox.put(request)

    @torch.inference_mode()
    def step(self) -> None:
        """Waits for a request if there is nothing to do."""
        while not self._inbox.empty() or not (self._waiting or self._running):
            self._waiting.append(self._inbox.get())
        self._rearrange(self._admit())
        if self._running:
            self._sample(self._running, self._decode())

    def _admit(self) -> dict[Request, Any]:
        """Starts the waiting requests that fit, oldest first. Returns the cache of each one's prompt."""
        rows = [request for request in self._running if not request.finish_reason.done()]
        by_prefix = defaultdict(list)
        while self._waiting and (not rows or self._fits([*rows, self._waiting[0]])):
            request = self._waiting.popleft()
            if not request.finish_reason.done():
                rows.append(request)
                by_prefix[request.prefix].append(request)
        admitted: dict[Request, Any] = {}
        for requests in by_prefix.values():
            cache, logits = self._prefill(requests[0])
            self._sample(requests, logits.expand(len(requests), -1))
            admitted |= dict.fromkeys(requests, cache)
        return admitted

    def _fits(self, rows: list[Request]) -> bool:
        if len(rows) > self._max_rows:
            return False
        width = max(len(request.prompt_ids) + request.max_tokens for request in rows)
        copies = 2 * len(rows) + PREFILLS_KEPT  # while rows are rearranged, the old cache and the new both exist
        return copies * (width * self._token_bytes + self._row_bytes) <= self._cache_bytes

    @torch.inference_mode()
    def _prefill(self, request: Request) -> tuple[Any, Tensor]:
        if request.prefix not in self._prefills:
            self.adapters.active = [(request.adapter, slice(None))] if request.adapter else []
            cache = new_cache(self.model.config)
            ids = torch.tensor([request.prompt_ids], device=self.model.device)
            logits = self.model(input_ids=ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
            self._prefills[request.prefix] = cache, logits[:, -1]
            if len(self._prefills) > PREFILLS_KEPT:
                self._prefills.popitem(last=False)
        return self._prefills[request.prefix]

    def _rearrange(self, admitted: dict[Request, Any]) -> None:
        places = {request: (self._cache, row) for row, request in enumerate(self._running)}
        places |= {request: (cache, 0) for request, cache in admitted.items()}
        rows = [request for request in places if not request.finish_reason.done()]
        rows.sort(key=lambda request: request.adapter.name if request.adapter else "")
        if rows != self._running:
            self._cache = gather([(*places[request], request.cached_tokens) for request in rows]) if rows else None
            self._running = rows

    def _decode(self) -> Tensor:
        self.adapters.active, start = [], 0
        for adapter, requests in groupby(self._running, lambda request: request.adapter):
            end = start + len(list(requests))
            if adapter:
                self.adapters.active.append((adapter, slice(start, end)))
            start = end
        device = self.model.device
        lengths = [request.cached_tokens for request in self._running]
        positions = torch.tensor(lengths, device=device)[:, None]
        return self.model(
            input_ids=torch.tensor([request.sampled_ids[-1:] for request in self._running], device=device),
            position_ids=positions,
            attention_mask=torch.arange(max(lengths), -1, -1, device=device) <= positions,
            past_key_values=self._cache,
            use_cache=True,
        ).logits[:, -1]

    def _sample(self, requests: list[Request], logits: Tensor) -> None:
        by_settings = defaultdict(list)
        for row, request in enumerate(requests):
            by_settings[request.temperature, request.top_k, request.top_p].append(row)
        for settings, rows in by_settings.items():
            uniforms = torch.tensor([requests[row].random.random() for row in rows], device=logits.device)
            tokens, logprobs = sample(logits[rows], *settings, uniforms)
            for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
                _record(requests[row], token, logprob)


def _record(request: Request, token: int, logprob: float) -> None:
    request.sampled_ids.append(token)
    request.logprobs.append(logprob)
    stopped = request.should_stop(request.sampled_ids)
    if stopped or len(request.sampled_ids) >= request.max_tokens:
        with suppress(InvalidStateError):  # withdrawn meanwhile
            request.finish_reason.set_result("stop" if stopped else "length")
