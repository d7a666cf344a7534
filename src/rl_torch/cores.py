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
    """Each service keeps one byte of a shared file set while it works, and reads the other's before every block."""

    def __init__(self, folder: str, service: Literal["trainer", "inference"], threads_alone: int) -> None:
        """With `threads_alone` 0, the process keeps the threads that it started with."""
        with Path(folder, "busy").open("a+b") as file:
            file.truncate(len(SERVICES))
            self._busy = mmap.mmap(file.fileno(), len(SERVICES))
        self._me = SERVICES.index(service)
        self._beside = torch.get_num_threads()
        self.most = threads_alone or self._beside

    def follow(self, blocks: Iterable[nn.Module]) -> None:
        if self.most != self._beside:
            for block in blocks:
                block.register_forward_hook(self._after_block)

    @contextmanager
    def working(self) -> Iterator[None]:
        self._busy[self._me] = 1
        self._adjust()
        try:
            yield
        finally:
            self._busy[self._me] = 0

    def _after_block(self, block: nn.Module, inputs: Any, output: Any) -> None:
        self._adjust()
        hidden = output[0] if isinstance(output, tuple) else output
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: self._adjust())

    def _adjust(self) -> None:
        threads = self._beside if self._busy[1 - self._me] else self.most
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
