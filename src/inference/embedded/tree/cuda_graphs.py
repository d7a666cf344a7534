"""CUDA graphs. Decoding launches thousands of tiny kernels, and a graph replays them all in one call."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from rl_core.sizes import GRAPHS_KEPT

Replay = Callable[[], Tensor]


class Graphs:
    def __init__(self, capture: Callable[[Replay], Replay]) -> None:
        self._capture = capture
        self._kept: OrderedDict[Hashable, tuple[list[Tensor], Replay]] = OrderedDict()

    def run(self, name: Hashable, function: Callable[..., Tensor], inputs: list[Tensor]) -> Tensor:
        """`name` must tell apart, and keep alive, whatever else `function` reads. It may run more than once.

        The result lasts until the next call.
        """
        key = (name, *(each.shape for each in inputs))
        if key not in self._kept:
            fixed = [each.clone() for each in inputs]
            self._kept[key] = fixed, self._capture(lambda: function(*fixed))
            if len(self._kept) > GRAPHS_KEPT:
                self._kept.popitem(last=False)
        self._kept.move_to_end(key)
        places, replay = self._kept[key]
        for place, each in zip(places, inputs, strict=True):
            place.copy_(each)
        return replay()


def cuda_capture() -> Callable[[Replay], Replay]:
    stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def capture(function: Replay) -> Replay:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries set themselves up on first use, which a graph cannot hold
            function()
        graph = torch.cuda.CUDAGraph()
        # Another thread may be loading an adapter meanwhile.
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            output = function()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return capture
