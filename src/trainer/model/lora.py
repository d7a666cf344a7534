"""Puts a PEFT adapter on a model, and runs its layers in fewer passes over memory than PEFT does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Linear
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rl_core.config import Lora
from rl_core.errors import InputError, suggest
from rl_torch.layers import blocks_of, routers_of, weights_beside_text_model
from rl_torch.matmul import linear
from rl_torch.nf4 import Nf4Linear


def add_adapter(model: Any, lora: Lora) -> LoraConfig:
    """Changes the model in place, and returns PEFT's config. The adapter is fp32, whatever the model is."""
    requested = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.r,
        lora_alpha=int(lora.alpha) if float(lora.alpha).is_integer() else lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=_target_layers(model, lora.target_modules),
    )
    full_names = set(requested.target_modules)
    peft_config = get_peft_model(model, requested).peft_config["default"]
    # PEFT shortens the names, and on loading would take "down_proj" for the experts' too, or for a vision tower's.
    if routers_of(model) or weights_beside_text_model(model):
        peft_config.target_modules = full_names
    return peft_config


def initialise_adapter(model: nn.Module) -> None:
    """On an empty model, PEFT drops the random values that it drew. This draws the same from the same seed."""
    for layer in _lora_layers(model):
        for matrix in (layer.lora_A, layer.lora_B):
            matrix["default"].to_empty(device="cpu").float().reset_parameters()
        layer.reset_lora_parameters("default", True)


class _FusedLinear(Linear):
    """Computes in the model's dtype, and adds the adapter's term inside its product."""

    def forward(self, inputs: Tensor) -> Tensor:
        if self.disable_adapters:
            return self._base(inputs)
        rows = inputs.flatten(0, -2)
        down = self.lora_A["default"].weight.to(rows.dtype)
        up = self.lora_B["default"].weight.to(rows.dtype)
        low_rank = self.lora_dropout["default"](rows) @ down.T
        return self._base(rows).addmm_(low_rank, up.T, alpha=self.scaling["default"]).unflatten(0, inputs.shape[:-1])

    def _base(self, inputs: Tensor) -> Tensor:
        if isinstance(self.base_layer, Nf4Linear):
            return self.base_layer(inputs)
        return linear(inputs, self.base_layer.weight, self.base_layer.bias)


def set_fused(model: nn.Module, fused: bool) -> None:
    """Switches every adapted layer between our forward pass and PEFT's."""
    for layer in _lora_layers(model):
        if type(layer.base_layer) in (nn.Linear, Nf4Linear):
            layer.__class__ = _FusedLinear if fused else Linear


@contextmanager
def adapter_disabled(model: nn.Module) -> Iterator[None]:
    """PEFT's own switch would also change requires_grad, which FSDP has already read."""
    layers = _lora_layers(model)
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def _lora_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, Linear)]


def _target_layers(model: Any, wanted: list[str] | None) -> list[str]:
    """Returns the full name of each linear layer in the blocks whose name ends in one of `wanted`."""
    in_blocks = {module for block in blocks_of(model) for module in block.modules()}
    in_blocks -= {module for router in routers_of(model) for module in router.modules()}
    names = []
    for name, layer in model.named_modules():
        is_routing = ".experts." in name or name.endswith("shared_expert_gate")
        if layer in in_blocks and type(layer) in (nn.Linear, Nf4Linear, Conv1D) and not is_routing:
            names.append(name)
    if wanted is None or wanted == ["all-linear"]:
        return names
    targets = []
    for ending in wanted:
        matches = [name for name in names if f".{name}".endswith(f".{ending}")]
        if not matches:
            advice = suggest(ending, {name.split(".")[-1] for name in names})
            raise InputError(f'lora.target_modules: the model\'s blocks have no linear layer "{ending}". {advice}')
        targets += matches
    return targets
