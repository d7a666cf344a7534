"""Spreads the policy over the ranks with FSDP2. What trains, its gradient and its moments are always fp32 shards."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

from trainer.distributed import on_any_rank


@dataclass(frozen=True)
class ShardingOptions:
    copies: int = 1  # above 1 it is HSDP: the ranks form so many groups, each of which shards the whole model
    offload: bool = False  # whether the shards live on the CPU


class ReplicatedBase:
    """Every rank holds the frozen base. The adapter is gathered once a step, and its gradient reduced once."""

    in_lockstep = False  # whether all ranks must run the same number of passes
    can_retry = True  # after a pass has run out of memory

    def __init__(self, policy: nn.Module, device: torch.device) -> None:
        policy.to(device)
        self._adapter: Any = _AdapterModules(module for module in policy.modules() if _has_trained_weights(module))
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        fully_shard(self._adapter, mesh=mesh, reshard_after_forward=False)

    @contextmanager
    def passes(self) -> Iterator[None]:
        """To FSDP, all the passes in here lie between one forward and one backward, so ranks need not keep step."""
        zero = self._adapter()  # FSDP gathers the adapter
        try:
            yield
        except BaseException:
            self._adapter.zero_grad()
            raise
        else:
            if zero.requires_grad:
                zero.backward()  # FSDP averages over the ranks the gradient that the passes have left
        finally:
            self._adapter.reshard()

    def reset(self) -> None:
        """Does nothing, since FSDP has no part in a single pass."""


class _AdapterModules(nn.Module):
    """Gives FSDP the adapter's matrices as one module, although they lie all over the model."""

    def __init__(self, matrices: Iterable[nn.Module]) -> None:
        super().__init__()
        self.matrices = nn.ModuleList(matrices)  # torch 2.10 refuses to shard a ModuleList itself

    def forward(self) -> Tensor:
        """Returns zero, with a gradient for every weight, so that a rank with no work has something to reduce."""
        return torch.cat([weight.flatten() for weight in self.parameters()]).sum() * 0


def _has_trained_weights(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters(recurse=False))


class ShardedBase:
    """Shards a base that trains, or is too large. Each block is gathered in every pass, which all ranks must join."""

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
        mesh = _mesh(device, shards.copies)
        offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if shards.offload else OffloadPolicy()
        precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in (*blocks, policy):
            sharded = fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
            sharded.set_custom_all_gather(_AgreedAllGather())
            sharded.set_custom_reduce_scatter(_AgreedReduceScatter())
        self._root: Any = policy
        self._sharded_modules: list[Any] = [*blocks, policy]
        # If every rank holds a whole copy, FSDP reduces their gradients with no collective of ours before it.
        is_always_agreed = shards.copies == 1 or shards.copies < dist.get_world_size()
        self.can_retry = is_always_agreed and hasattr(policy, "reset_iter_state")  # which older torch lacks

        # `to_empty` would also wipe the buffers, such as the rotary frequencies, which no file holds.
        buffers = {module: dict(module.named_buffers(recurse=False)) for module in policy.modules()}
        policy.to_empty(device="cpu" if shards.offload else device)
        for module, by_name in buffers.items():
            for name, buffer in by_name.items():
                setattr(module, name, buffer.to(device))

    @contextmanager
    def passes(self) -> Iterator[None]:
        yield
        self._root.reshard()  # without a backward pass it would stay gathered, and miss the next change of its shards

    def reset(self) -> None:
        self._root.reset_iter_state()
        for module in self._sharded_modules:  # FSDP keeps on the gathered weights the gradient that it has not reduced
            module.unshard()
            module.zero_grad()
            module.reshard()


class FailedOnAnotherRank(Exception):
    """Another rank has run out of memory, and will not join this collective."""


def _agree_to_go_on() -> None:
    """A rank that has failed answers this once, in `oom.py`. So all ranks stop before the same collective."""
    if on_any_rank(False):
        raise FailedOnAnotherRank


class _AgreedAllGather(DefaultAllGather):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _agree_to_go_on()
        return super().__call__(*args, **kwargs)


class _AgreedReduceScatter(DefaultReduceScatter):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _agree_to_go_on()
        return super().__call__(*args, **kwargs)


def _mesh(device: torch.device, copies: int) -> DeviceMesh:
    ranks = dist.get_world_size()
    if copies == 1:
        return init_device_mesh(device.type, (ranks,), mesh_dim_names=("shard",))
    return init_device_mesh(device.type, (copies, ranks // copies), mesh_dim_names=("copy", "shard"))
