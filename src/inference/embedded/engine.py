"""The engine batches continuously: a request joins the running batch once it fits, and leaves it once it is done."""

import queue
import threading
import time
from collections import defaultdict, deque
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from inference.embedded.lora import AdapterLayers
from inference.embedded.request import Request
from inference.embedded.sampler import sample
from rl_torch.matmul import set_weight
from rl_torch.model_files import ModelFiles
from rl_torch.offload import Offloader

DRAIN_SECONDS = 0.01


class Runner(Protocol):
    """Holds the model and its KV cache, and runs the forward passes."""

    model: Any
    adapters: AdapterLayers

    def admit(self, request: Request) -> bool:
        """Reserves room in the KV cache for the request at its longest. Returns False if there is too little."""

    def release(self, request: Request) -> None:
        """Frees the room that the request had."""

    def drop_cache(self) -> None:
        """Frees the KV cache. No request is admitted then, and none will be until `restore_cache`."""

    def restore_cache(self) -> None: ...

    def next_token_logits(self, requests: list[Request]) -> tuple[Tensor, list[int]]:
        """Takes all admitted requests. Returns logits as [rows, vocabulary], and the row of each request."""


class Engine:
    """Queues requests, and samples for those that fit. One thread calls `step`, and any thread may call `submit`."""

    def __init__(self, runner: Runner, max_requests: int) -> None:
        self.runner = runner
        self.sampled_tokens = 0
        self._max_requests = max_requests
        self._inbox: queue.SimpleQueue[tuple[Request, ...]] = queue.SimpleQueue()
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._weights_lock = threading.Lock()
        self.is_sleeping = False
        self._unpaused = threading.Event()
        self.resume()

    @torch.inference_mode()
    def step(self) -> None:
        """Samples one more token for every running request."""
        self._unpaused.wait()
        with self._weights_lock:  # weights are replaced, or put to sleep, only between steps
            self._retire_finished()  # frees their room in the KV cache
            self._admit_waiting()  # as many as now fit
            if self._running:
                logits, rows = self.runner.next_token_logits(self._running)
                row_of = dict(zip(self._running, rows, strict=True))
                self._sample_tokens(logits, row_of)
                self._score_tokens(logits, row_of)
                self.sampled_tokens += len(self._running)

    def submit(self, *requests: Request) -> None:
        """Queues the requests, so that one step sees all of them or none."""
        self._inbox.put(requests)

    @property
    def request_count(self) -> int:
        return len(self._waiting) + len(self._running)

    @property
    def idle(self) -> bool:
        return self._inbox.empty() and not self._waiting and not self._running

    def wait_for_work(self) -> None:
        if self.idle:
            self._waiting.extend(self._inbox.get())

    def pause(self) -> None:
        """Pauses the engine after the step that is under way."""
        self._unpaused.clear()

    def resume(self) -> None:
        self._unpaused.set()

    def sleep(self) -> None:
        """Waits for the requests to finish, and then leaves the device. Those that come later wait for `wake_up`."""
        while not self.is_sleeping:
            self._weights_lock.acquire()  # and it is held for as long as the engine sleeps
            if self.idle:
                self.runner.drop_cache()
                self._offloader.leave_device()
                self.is_sleeping = True
            else:
                self._weights_lock.release()
                time.sleep(DRAIN_SECONDS)

    def wake_up(self) -> None:
        if self.is_sleeping:
            self._offloader.return_to_device()
            self.runner.restore_cache()
            self.is_sleeping = False
            self._weights_lock.release()

    @cached_property
    def _offloader(self) -> Offloader:
        return Offloader(self.runner.model.parameters())

    @torch.no_grad()
    def replace_weights(self, folder: Path) -> None:
        """Copies new weights in place, so that no second model exists and CUDA graphs stay valid. It is thread-safe."""
        model = self.runner.model
        with self._weights_lock, ModelFiles(folder) as stored:
            for name in model.state_dict():
                module_name, _, attribute = name.rpartition(".")
                set_weight(model.get_submodule(module_name), attribute, stored.read(name, model))

    def _retire_finished(self) -> None:
        finished = [request for request in self._running if request.finish_reason.done()]
        for request in finished:
            self._running.remove(request)
            self.runner.release(request)

    def _admit_waiting(self) -> None:
        """Admits the oldest request first, and none past one that does not fit, so that a long one is never starved."""
        while not self._inbox.empty():
            self._waiting.extend(self._inbox.get())
        while self._waiting and len(self._running) < self._max_requests:
            oldest = self._waiting[0]
            withdrawn = oldest.finish_reason.done()
            if not withdrawn:
                if not self.runner.admit(oldest):
                    break
                self._running.append(oldest)
            self._waiting.popleft()

    def _sample_tokens(self, logits: Tensor, row_of: dict[Request, int]) -> None:
        """Gives each running request its next token. Requests with the same settings are sampled in one call."""
        by_settings = defaultdict(list)
        for request in self._running:
            if not request.forced_ids:
                by_settings[request.temperature, request.top_k, request.top_p].append(request)

        for (temperature, top_k, top_p), requests in by_settings.items():
            uniforms = torch.tensor([request.random.random() for request in requests], device=logits.device)
            their_logits = logits[[row_of[request] for request in requests]]
            tokens, logprobs = sample(their_logits, temperature, top_k, top_p, uniforms)
            for request, token, logprob in zip(requests, tokens.tolist(), logprobs.tolist(), strict=True):
                request.append_token(token, logprob)

    def _score_tokens(self, logits: Tensor, row_of: dict[Request, int]) -> None:
        """Gives each request that has forced ids the next of those, with its logprob."""
        requests = [request for request in self._running if request.forced_ids]
        if not requests:
            return
        tokens = [request.forced_ids[len(request.sampled_ids)] for request in requests]
        distributions = logits[[row_of[request] for request in requests]].float().log_softmax(-1)
        logprobs = distributions[range(len(requests)), tokens]
        for request, token, logprob in zip(requests, tokens, logprobs.tolist(), strict=True):
            request.append_token(token, logprob)
