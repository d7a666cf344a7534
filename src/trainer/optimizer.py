"""AdamW with clipping, warm-up and decay."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl_core.config import Optimizer
from trainer.distributed import local, shard_count


def learning_rate_at(step: int, peak: float, max_steps: int, settings: Optimizer) -> float:
    """Steps count from 1. Decay would reach 0 one step after the last, so that every step trains."""
    if step <= settings.warmup_steps:
        return peak * step / settings.warmup_steps
    done = (step - 1 - settings.warmup_steps) / (max_steps - settings.warmup_steps)
    return peak * {"none": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.decay]


class AdamW:
    """It works on each rank's own shards as plain tensors: DTensor would plan the first update for seconds."""

    def __init__(self, parameters: Iterable[nn.Parameter], settings: Optimizer) -> None:
        self._parameters, self._max_norm = list(parameters), settings.max_grad_norm
        self._shards = [local(parameter) for parameter in self._parameters]
        betas = settings.betas[0], settings.betas[1]
        self._adam = torch.optim.AdamW(self._shards, betas=betas, weight_decay=settings.weight_decay, fused=True)

    def update(self, learning_rate: float) -> float:
        """Applies and clears the gradient, and returns its norm before clipping.

        No gradient, or one that is not finite, changes nothing: not even momentum or weight decay.
        """
        for parameter, shard in zip(self._parameters, self._shards, strict=True):
            shard.data = local(parameter)  # FSDP may move a shard, to pad it
            shard.grad, parameter.grad = None if parameter.grad is None else local(parameter.grad), None
        gradients = [shard.grad for shard in self._shards if shard.grad is not None]
        dist.all_reduce(squares := nn.utils.get_total_norm(gradients, foreach=True).cpu().double() ** 2)
        copies = dist.get_world_size() // shard_count(self._parameters[0])
        if 0 < (norm := (squares / copies).sqrt()) < math.inf:
            nn.utils.clip_grads_with_norm_(self._shards, self._max_norm, norm.float(), foreach=True)
            self._adam.param_groups[0]["lr"] = learning_rate
            self._adam.step()
        self._adam.zero_grad()
        return norm.item()

    def state(self) -> list[dict[str, Tensor]]:
        """For each parameter, its count of updates and this rank's rows of its moments. Empty before any update."""
        return [self._adam.state.get(shard, {}) for shard in self._shards]

    def load(self, states: Sequence[dict[str, Tensor]]) -> None:
        stored = {index: state for index, state in enumerate(states) if state}
        self._adam.load_state_dict(self._adam.state_dict() | {"state": stored})
