"""How FSDP2 spreads the policy over the ranks. The adapter, its gradient and its moments are always shards in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


class WholeBase:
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
    """For a base that is too large for that. Each block is gathered in every pass, which all ranks must join."""

    in_lockstep = True

    def __init__(self, policy: nn.Module, blocks: list[nn.Module], device: torch.device, dtype: torch.dtype) -> None:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in (*blocks, policy):
            fully_shard(module, mesh=mesh, mp_policy=precision)

    @contextmanager
    def passes(self) -> Iterator[None]:
        yield
