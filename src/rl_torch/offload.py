"""Moves frozen weights off a device and back, for services that take turns on it."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Offloader:
    """Keeps one copy of the weights in host memory. They never change, so leaving the device copies nothing."""

    def __init__(self, weights: Iterable[nn.Parameter] = ()) -> None:
        """Without weights it does nothing, as suits a service that has its device all the time."""
        self._copies: list[tuple[nn.Parameter, Tensor]] = [(weight, weight.data.cpu()) for weight in weights]

    def leave_device(self) -> None:
        """Empties the weights, so that any use of them fails, and hands the memory back to the driver."""
        if not self._copies:
            return
        for weight, _ in self._copies:
            weight.data = weight.new_empty(0)
        gc.collect()
        torch.cuda.empty_cache()

    def return_to_device(self) -> None:
        for weight, copy in self._copies:
            weight.data = copy.to(weight.device)

    @contextmanager
    def on_device(self) -> Iterator[None]:
        self.return_to_device()
        yield
        self.leave_device()
