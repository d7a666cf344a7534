"""Clips the gradient, and has the config's optimizer apply it."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl_core.config import Optimizer
from rl_core.errors import InputError
from rl_core.plugins import PluginSource, bind, explain
from trainer.distributed import local_shard, shard_count
from trainer.optimizers.views import OptimizerView, RowShards, WholeTensors

OptimizerState = dict[str, dict[str, Any]]  # by the parameter's name, and then by the optimizer's own key


class Updater:
    """Holds this rank's optimizers. Every rank must make one, and call `update`."""

    def __init__(self, parameters: dict[str, nn.Parameter], settings: Optimizer) -> None:
        self._parameters = list(parameters.values())
        self._max_norm = settings.max_grad_norm
        self.update_count = 0  # of the updates that have changed the weights, also before a resume
        takes_shards = settings.is_elementwise or dist.get_world_size() == 1
        self.view: OptimizerView = RowShards(parameters) if takes_shards else WholeTensors(parameters)
        self._optimizers = _build_optimizers(self.view.weights, settings) if self.view.weights else []

    def update(self, learning_rate: float) -> float:
        """Applies and clears the gradient, and returns its norm before clipping.

        No gradient, or one that is not finite, changes nothing: not even momentum or weight decay.
        """
        norm = self._gradient_norm()
        if 0 < norm < math.inf:
            self.view.before_update()
            if self.view.weights:
                nn.utils.clip_grads_with_norm_(self.view.weights.values(), self._max_norm, norm.float(), foreach=True)
            for optimizer in self._optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate * group.get("lr_scale", 1)
                optimizer.step()
                optimizer.zero_grad()
            self.view.after_update()
            self.update_count += 1
        for parameter in self._parameters:
            parameter.grad = None
        return norm.item()

    def state(self) -> OptimizerState:
        """Returns this rank's part of the state. A parameter that was never updated has none."""
        state: OptimizerState = {}
        for optimizer in self._optimizers:
            state |= {
                name: optimizer.state[each] for name, each in self.view.weights.items() if each in optimizer.state
            }
        return state

    def load(self, state: OptimizerState) -> None:
        names = {weights: name for name, weights in self.view.weights.items()}
        for optimizer in self._optimizers:
            in_order = [names[weights] for weights in _weights_of(optimizer)]
            by_index = {index: state[name] for index, name in enumerate(in_order) if name in state}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": by_index})

    def _gradient_norm(self) -> Tensor:
        """Returns the norm of the whole gradient, over all ranks' shards."""
        gradients = [local_shard(parameter.grad) for parameter in self._parameters if parameter.grad is not None]
        squared_norm = nn.utils.get_total_norm(gradients, foreach=True).cpu().double() ** 2
        dist.all_reduce(squared_norm)
        # With HSDP, several ranks hold each shard, and all of them have added it to the sum.
        copies = dist.get_world_size() // shard_count(self._parameters[0])
        return (squared_norm / copies).sqrt()


def _build_optimizers(weights: dict[str, Tensor], settings: Optimizer) -> list[torch.optim.Optimizer]:
    source = PluginSource.find("optimizer", settings.name)
    build = bind("optimizer", source.load(source.read()), settings.args, inputs=("weights", "settings"))
    try:
        built = build(dict(weights), settings)
    except Exception as error:
        raise InputError(f'optimizer "{settings.name}" raised an error.\n{explain(error)}') from None

    optimizers = built if isinstance(built, list) else [built]
    if not all(isinstance(optimizer, torch.optim.Optimizer) for optimizer in optimizers):
        raise InputError(f'optimizer "{settings.name}" must return a torch.optim.Optimizer, or a list of them.')
    given_out = [each for optimizer in optimizers for each in _weights_of(optimizer)]
    if sorted(map(id, given_out)) != sorted(map(id, weights.values())):
        raise InputError(f'optimizer "{settings.name}" must put each of the weights in exactly one optimizer.')
    return optimizers


def _weights_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weights for group in optimizer.param_groups for weights in group["params"]]
