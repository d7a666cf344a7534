"""Updates the weights by AdamW, with gradient clipping."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl_core.config import Optimizer
from trainer.distributed import local_shard, shard_count


class AdamW:
    """Runs torch's AdamW on this rank's shards, as plain tensors. On DTensors, the first update would take seconds.

    That is right only for an optimizer that treats each number by itself. One that needs whole matrices must gather.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], settings: Optimizer) -> None:
        self._parameters = list(parameters)
        self._shards = [local_shard(parameter) for parameter in self._parameters]
        self._max_norm = settings.max_grad_norm
        beta1, beta2 = settings.betas
        self._adam = torch.optim.AdamW(
            self._shards, betas=(beta1, beta2), weight_decay=settings.weight_decay, fused=True
        )

    def update(self, learning_rate: float) -> float:
        """Applies and clears the gradient, and returns its norm before clipping.

        No gradient, or one that is not finite, changes nothing: not even momentum or weight decay.
        """
        self._move_gradients_to_shards()
        norm = self._gradient_norm()
        if 0 < norm < math.inf:
            nn.utils.clip_grads_with_norm_(self._shards, self._max_norm, norm.float(), foreach=True)
            self._adam.param_groups[0]["lr"] = learning_rate
            self._adam.step()
        self._adam.zero_grad()
        return norm.item()

    @property
    def update_count(self) -> int:
        """Counts the updates that have changed the weights, also before a resume."""
        return max((int(state["step"]) for state in self._adam.state.values()), default=0)

    def state(self) -> list[dict[str, Tensor]]:
        """Returns each parameter's count of updates and this rank's rows of its moments, or nothing before any."""
        return [self._adam.state.get(shard, {}) for shard in self._shards]

    def load(self, states: Sequence[dict[str, Tensor]]) -> None:
        stored = {index: state for index, state in enumerate(states) if state}
        self._adam.load_state_dict(self._adam.state_dict() | {"state": stored})

    def _move_gradients_to_shards(self) -> None:
        for parameter, shard in zip(self._parameters, self._shards, strict=True):
            shard.data = local_shard(parameter)  # FSDP may move a shard, to pad it
            shard.grad = None if parameter.grad is None else local_shard(parameter.grad)
            parameter.grad = None

    def _gradient_norm(self) -> Tensor:
        """Returns the norm of the whole gradient, over all ranks' shards."""
        gradients = [shard.grad for shard in self._shards if shard.grad is not None]
        squared_norm = nn.utils.get_total_norm(gradients, foreach=True).cpu().double() ** 2
        dist.all_reduce(squared_norm)
        # With HSDP, several ranks hold each shard, and all of them have added it to the sum.
        copies = dist.get_world_size() // shard_count(self._parameters[0])
        return (squared_norm / copies).sqrt()
