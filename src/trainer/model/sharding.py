"""How FSDP2 spreads the policy over the ranks. What trains, its gradient and its moments are always fp32 shards."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard


@dataclass(frozen=True)
class ShardingOptions:
    copies: int = 1
    offload: bool = False


class ReplicatedBase:
    """Every rank holds the frozen base. The adapter is gathered once a step, and its gradient reduced once."""

    in_lockstep = False

    def __init__(self, policy: nn.Module, device: torch.device) -> None:
        self._adapter = _Adapter(
            module for module in policy.to(device).modules() if any(w.requires_grad for w in module.parameters(False))
        )
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        fully_shard(self._adapter, mesh=mesh, reshard_after_forward=False)

    @contextmanager
    def passes(self) -> Iterator[None]:
        """To FSDP, all the passes in here lie between one forward and one backward, so ranks need not keep step."""
        zero = self._adapter()
        try:
            yield
        except BaseException:
            self._adapter.zero_grad()
            raise
        else:
            if zero.requires_grad:
                zero.backward()
        finally:
            self._adapter.reshard()  # type: ignore[operator]


class _Adapter(nn.ModuleList):
    def forward(self) -> Tensor:
        """Zero, with a gradient for every weight, so that a rank with no work has something to reduce."""
        return torch.cat([weight.flatten() for weight in self.parameters()]).sum() * 0


class ShardedBase:
    """For a base that trains, or is too large. Each block is gathered in every pass, which all ranks must join."""

    in_lockstep = True

    def __init__(
        self,
        policy: nn.Module,
        blocks: list[nn.Module],
        device: torch.device,
        dtype: torch.dtype,
        shards: ShardingOptions,
    ) -> None:
        """The parameters must be on the meta device. Each rank's rows are allocated, and left for it to fill."""
        ranks, copies = dist.get_world_size(), shards.copies
        shape = {"copy": copies, "shard": ranks // copies} if copies > 1 else {"shard": ranks}
        mesh = init_device_mesh(device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
        offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if shards.offload else OffloadPolicy()
        precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in (*blocks, policy):
            fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
        self._root: Any = policy
        buffers = [(module, dict(module.named_buffers(recurse=False))) for module in policy.modules()]
        policy.to_empty(device="cpu" if shards.offload else device)
        for module, own in buffers:
            for name, buffer in own.items():
                setattr(module, name, buffer.to(device))

    @contextmanager
    def passes(self) -> Iterator[None]:
        yield
        self._root.reshard()  # without a backward pass it would stay whole, and miss the next change of its shards
