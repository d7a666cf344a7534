"""Holds what differs between LoRA and full fine-tuning. The policy chooses one of the two as it is built."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import torch
from torch import Tensor

from rl_core.config import Lora
from rl_core.model.weight_names import name_in_adapter_file
from trainer.model import loading
from trainer.model.lora import adapter_disabled, add_adapter, initialise_adapter

if TYPE_CHECKING:
    from trainer.model.policy import Policy

FastPath = Literal["chunked head", "fused adapter", "packing", "FlashAttention", "compilation"]
Randn = Callable[[torch.Size], Tensor]


class Tuning(Protocol):
    """Says which weights train, and what follows from that."""

    parameters_are: str  # what the console calls them
    always_sharded: bool
    starts_at_zero: bool  # whether half of what trains is 0 at first, which would hide faults from a check
    fast_paths: tuple[FastPath, ...]  # that any model may take
    noise_scale: float  # at which `add_noise` moves the logprobs of a typical model a little

    def base_dtype(self, compute_dtype: torch.dtype) -> torch.dtype:
        """Returns the dtype in which the base model's weights are kept."""

    def prepare(self, model: Any, seed: int, is_empty: bool) -> dict[str, Tensor]:
        """Makes the model ready to train. If it is empty, this returns the values that no file will provide."""

    def stored_name(self, parameter_name: str) -> str:
        """Returns the name under which a trained parameter is saved."""

    def load(self, policy: "Policy", folder: str | Path) -> None:
        """Loads trained weights, as a checkpoint or `final/` holds them."""

    def reference(self, policy: "Policy") -> AbstractContextManager["Policy"]:
        """Provides the base model, as it was before any training."""

    def other_models(self) -> list["Policy"]:
        """Lists the models that it has loaded beside the policy."""

    def takes_noise(self, name: str) -> bool: ...

    def add_noise(self, shard: Tensor, scale: float, randn: Randn) -> None: ...


class LoraTuning:
    """Trains a low-rank adapter on a frozen base."""

    parameters_are = "adapter parameters"
    always_sharded = False
    starts_at_zero = True
    fast_paths: tuple[FastPath, ...] = ("chunked head", "fused adapter")

    def __init__(self, lora: Lora) -> None:
        self._lora = lora
        self.noise_scale = 0.005 * lora.r**0.5 / lora.alpha

    def base_dtype(self, compute_dtype: torch.dtype) -> torch.dtype:
        return compute_dtype

    def prepare(self, model: Any, seed: int, is_empty: bool) -> dict[str, Tensor]:
        torch.manual_seed(seed)  # every rank must start from the same adapter
        self.peft_config = add_adapter(model, self._lora)
        model.eval()
        if not is_empty:
            return {}
        torch.manual_seed(seed)
        initialise_adapter(model)
        adapter = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        return {self.stored_name(name): weight.detach() for name, weight in adapter.items()}

    def stored_name(self, parameter_name: str) -> str:
        return name_in_adapter_file(parameter_name)

    def load(self, policy: "Policy", folder: str | Path) -> None:
        parameters = policy.trained()
        loading.fill(parameters, loading.read_adapter(folder, parameters))

    @contextmanager
    def reference(self, policy: "Policy") -> Iterator["Policy"]:
        with adapter_disabled(policy.model):
            yield policy

    def other_models(self) -> list["Policy"]:
        return []

    def takes_noise(self, name: str) -> bool:
        return "lora_B" in name

    def add_noise(self, shard: Tensor, scale: float, randn: Randn) -> None:
        shard.add_(randn(shard.shape), alpha=scale)


class FullTuning:
    """Trains all weights. They are kept in fp32, since 16 bits would round a small update away."""

    parameters_are = "trained parameters"
    always_sharded = True
    starts_at_zero = False
    fast_paths: tuple[FastPath, ...] = ("chunked head",)
    noise_scale = 0.02

    def __init__(self, load_frozen_base: Callable[[], "Policy"]) -> None:
        self._frozen_base = cache(load_frozen_base)  # a second model, which is loaded only if a loss needs it

    def base_dtype(self, compute_dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def prepare(self, model: Any, seed: int, is_empty: bool) -> dict[str, Tensor]:
        return {}

    def stored_name(self, parameter_name: str) -> str:
        return parameter_name

    def load(self, policy: "Policy", folder: str | Path) -> None:
        loading.fill_model(policy.model, folder)

    @contextmanager
    def reference(self, policy: "Policy") -> Iterator["Policy"]:
        base = self._frozen_base()
        base.share_prefixes = policy.share_prefixes
        if base.fast_paths != policy.fast_paths:
            base.use(policy.fast_paths)
        yield base

    def other_models(self) -> list["Policy"]:
        return [self._frozen_base()] if self._frozen_base.cache_info().currsize else []

    def takes_noise(self, name: str) -> bool:
        return True

    def add_noise(self, shard: Tensor, scale: float, randn: Randn) -> None:
        shard.mul_(1 + scale * randn(shard.shape[-1:]))  # a factor for each column: one for each weight is too slow
