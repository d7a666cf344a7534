"""Lends an idle service's CPU cores to the busy one. More busy threads than cores would be many times slower."""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

SERVICES = ("trainer", "inference")


class Cores:
    """Sets torch's number of threads by whether the other service is working.

    Each service keeps one byte of a shared file set while it works, and reads the other's between the model's blocks.
    """

    def __init__(self, folder: str, service: Literal["trainer", "inference"], threads_alone: int) -> None:
        """If `threads_alone` is 0, the process keeps the threads that it started with."""
        with Path(folder, "busy").open("a+b") as file:
            file.truncate(len(SERVICES))
            self._busy = mmap.mmap(file.fileno(), len(SERVICES))
        self._this_service = SERVICES.index(service)
        self._other_service = 1 - self._this_service
        self._threads_when_sharing = torch.get_num_threads()
        self.max_threads = threads_alone or self._threads_when_sharing  # the threads while the other service is idle

    def follow(self, blocks: Iterable[nn.Module]) -> None:
        """Adjusts the threads after each of these blocks from now on, in forward and in backward passes."""
        if self.max_threads != self._threads_when_sharing:
            for block in blocks:
                block.register_forward_hook(self._after_block)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Marks this service as busy, so that the other gives back the cores that it has borrowed."""
        self._busy[self._this_service] = 1
        self._adjust_threads()
        try:
            yield
        finally:
            self._busy[self._this_service] = 0

    def _after_block(self, block: nn.Module, inputs: Any, output: Any) -> None:
        self._adjust_threads()
        hidden = output[0] if isinstance(output, tuple) else output
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: self._adjust_threads())

    def _adjust_threads(self) -> None:
        threads = self._threads_when_sharing if self._busy[self._other_service] else self.max_threads
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
