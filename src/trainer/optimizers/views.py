"""FSDP cuts each parameter into rows, one share for each rank. A view decides what of that an optimizer is shown.

Row shards cost nothing, but they suit only an optimizer that treats each number by itself.
Any other, such as Muon, would be silently wrong on them, and is shown whole tensors.
"""

from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.distributed import holds_a_copy, local_rows, local_shard


class OptimizerView(Protocol):
    weights: dict[str, Tensor]  # that this rank's optimizer updates, as plain tensors. On DTensors it would be slow
    saves_state: bool  # whether a checkpoint needs this rank's part of the optimizer's state

    def before_update(self) -> None:
        """Gives `weights` the parameters' present values and gradients. Every rank must call it."""

    def after_update(self) -> None:
        """Gives the parameters the new values of `weights`. Every rank must call it."""

    def rows_of(self, name: str) -> slice:
        """Returns which rows of a parameter's whole state this rank holds."""


class RowShards:
    """Each rank updates its own rows of every parameter, in place."""

    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        self._parameters = parameters
        self.weights = {name: local_shard(parameter) for name, parameter in parameters.items()}
        self.saves_state = not holds_a_copy(next(iter(parameters.values())))

    def before_update(self) -> None:
        for name, parameter in self._parameters.items():
            self.weights[name].data = local_shard(parameter)  # FSDP may move a shard, to pad it
            self.weights[name].grad = None if parameter.grad is None else local_shard(parameter.grad)

    def after_update(self) -> None:
        pass

    def rows_of(self, name: str) -> slice:
        if dist.get_world_size() == 1:  # then any optimizer may have this view, and its state any shape
            return slice(None)
        rows = local_rows(self._parameters[name])
        return slice(rows.start, rows.stop)


class WholeTensors:
    """Each parameter has one rank as its owner, which gathers it, updates it, and sends it back to the others."""

    saves_state = True

    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        self._parameters = parameters
        self._owners = _share_out(parameters, dist.get_world_size())
        self.weights = {}
        for name, parameter in parameters.items():
            whole = self._gather(parameter, self._owners[name])
            if self._owners[name] == dist.get_rank():
                self.weights[name] = whole

    def before_update(self) -> None:
        for name, parameter in self._parameters.items():
            owner = self._owners[name]
            whole = self._gather(parameter, owner)  # the learning rate's rule may have resized the last update
            gradient = None if parameter.grad is None else self._gather(parameter.grad, owner)
            if name in self.weights:
                self.weights[name].copy_(whole)
                self.weights[name].grad = gradient

    def after_update(self) -> None:
        for name, parameter in self._parameters.items():
            shard = local_shard(parameter)
            whole = self.weights[name] if name in self.weights else shard.new_empty(parameter.shape)
            dist.broadcast(whole, self._owners[name])
            rows = local_rows(parameter)
            shard.copy_(whole[rows.start : rows.stop])

    def rows_of(self, name: str) -> slice:
        return slice(None)

    def _gather(self, sharded: Tensor, owner: int) -> Tensor:
        """Returns the whole tensor on its owner. On the other ranks, the result means nothing."""
        shard = local_shard(sharded)
        whole = torch.zeros(sharded.shape, dtype=shard.dtype, device=shard.device)
        if not holds_a_copy(sharded):
            rows = local_rows(sharded)
            whole[rows.start : rows.stop] = shard
        dist.reduce(whole, owner)
        return whole


def _share_out(parameters: dict[str, nn.Parameter], ranks: int) -> dict[str, int]:
    """Gives each parameter, the largest first, to the rank that has the least so far."""
    loads = [0] * ranks
    owners = {}
    for name in sorted(parameters, key=lambda name: -parameters[name].numel()):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += parameters[name].numel()
    return owners
