"""Continuous batching: each step admits the requests that fit, samples one token for each, and retires the finished."""

import queue
import threading
from collections import defaultdict, deque
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from inference.embedded.lora import AdapterLayers
from inference.embedded.request import Request
from inference.embedded.sampler import sample
from rl_torch.matmul import set_weight
from rl_torch.stored import Stored


class Runner(Protocol):
    """Holds the model, and its memory of the requests in progress."""

    model: Any
    adapters: AdapterLayers

    def admit(self, request: Request) -> bool:
        """Sets memory aside for the whole request, if there is enough."""

    def release(self, request: Request) -> None: ...

    def logits(self, requests: list[Request]) -> tuple[Tensor, list[int]]:
        """For the next token of all that are admitted, and which row is each one's."""


class Engine:
    def __init__(self, runner: Runner, max_requests: int) -> None:
        self.runner, self._max_requests = runner, max_requests
        self._inbox: queue.SimpleQueue[tuple[Request, ...]] = queue.SimpleQueue()
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self.sampled = 0  # tokens
        self._unpaused, self._using_model = threading.Event(), threading.Lock()
        self.resume()

    def submit(self, *requests: Request) -> None:
        """Safe from any thread. They join the queue together."""
        self._inbox.put(requests)

    @property
    def requests(self) -> int:
        return len(self._waiting) + len(self._running)

    @property
    def idle(self) -> bool:
        return self._inbox.empty() and not (self._waiting or self._running)

    def wait_for_work(self) -> None:
        if self.idle:
            self._waiting.extend(self._inbox.get())

    def pause(self) -> None:
        """After the step that is under way."""
        self._unpaused.clear()

    def resume(self) -> None:
        self._unpaused.set()

    @torch.no_grad()
    def replace_weights(self, folder: Path) -> None:
        """Safe from any thread. In place, so that no second model exists and CUDA graphs stay valid."""
        model = self.runner.model
        with self._using_model, Stored(folder) as stored:
            for name in model.state_dict():
                owner, _, attribute = name.rpartition(".")
                set_weight(model.get_submodule(owner), attribute, stored.read(name, model))

    @torch.inference_mode()
    def step(self) -> None:
        self._unpaused.wait()
        self._retire()
        self._admit()
        if self._running:
            with self._using_model:
                self._sample(*self.runner.logits(self._running))
            self.sampled += len(self._running)

    def _retire(self) -> None:
        for request in [request for request in self._running if request.finish_reason.done()]:
            self._running.remove(request)
            self.runner.release(request)

    def _admit(self) -> None:
        """Oldest first, so that a long request is never starved."""
        while not self._inbox.empty():
            self._waiting.extend(self._inbox.get())
        while self._waiting and len(self._running) < self._max_requests:
            if not self._waiting[0].finish_reason.done():
                if not self.runner.admit(self._waiting[0]):
                    break
                self._running.append(self._waiting[0])
            self._waiting.popleft()

    def _sample(self, logits: Tensor, rows: list[int]) -> None:
        by_settings = defaultdict(list)
        for request, row in zip(self._running, rows, strict=True):
            by_settings[request.temperature, request.top_k, request.top_p].append((request, row))
        for settings, pairs in by_settings.items():
            uniforms = torch.tensor([request.random.random() for request, _ in pairs], device=logits.device)
            tokens, logprobs = sample(logits[[row for _, row in pairs]], *settings, uniforms)
            for (request, _), token, logprob in zip(pairs, tokens.tolist(), logprobs.tolist(), strict=True):
                request.record(token, logprob)
