"""Captures decoding passes as CUDA graphs. A pass launches thousands of tiny kernels, which one call then replays."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from rl_core.sizes import GRAPHS_KEPT

Computation = Callable[[], Tensor]
Capture = Callable[[Computation], Computation]  # returns a function that replays the kernels of its argument


class _CapturedGraph(NamedTuple):
    static_inputs: list[Tensor]  # every replay reads these very tensors
    replay: Computation


class GraphCache:
    """Keeps the most recently used graphs, one for each combination of input shapes."""

    def __init__(self, new_capture: Callable[[], Capture]) -> None:
        self._new_capture = new_capture
        self.clear()

    def clear(self) -> None:
        """Frees every graph. Their pool of memory ends with them, so later ones get another."""
        self._capture = self._new_capture()
        self._graphs: OrderedDict[Hashable, _CapturedGraph] = OrderedDict()

    def run(self, name: Hashable, function: Callable[..., Tensor], inputs: list[Tensor]) -> Tensor:
        """Returns `function(*inputs)`, in a tensor that is valid until the next call.

        `name` must tell apart, and keep alive, whatever else `function` reads. `function` may run more than once.
        """
        key = (name, *(tensor.shape for tensor in inputs))
        if key not in self._graphs:
            static_inputs = [tensor.clone() for tensor in inputs]
            replay = self._capture(lambda: function(*static_inputs))
            self._graphs[key] = _CapturedGraph(static_inputs, replay)
            if len(self._graphs) > GRAPHS_KEPT:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)

        graph = self._graphs[key]
        for static_input, tensor in zip(graph.static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        return graph.replay()


def cuda_capture() -> Capture:
    """Returns a function that captures graphs, all on one stream and in one pool of memory."""
    stream = torch.cuda.Stream()
    pool = torch.cuda.graph_pool_handle()

    def capture(function: Computation) -> Computation:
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
