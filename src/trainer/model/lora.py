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
from rl_torch.layers import blocks_of, routers_of
from rl_torch.matmul import linear


def adapt(model: Any, lora: Lora) -> LoraConfig:
    """In place. The adapter is fp32, whatever the model is."""
    settings = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.r,
        lora_alpha=int(lora.alpha) if float(lora.alpha).is_integer() else lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=_targets(model, lora.target_modules),
    )
    targets = set(settings.target_modules)
    stored = get_peft_model(model, settings).peft_config["default"]
    if routers_of(model):  # PEFT shortens the names, and on loading would take "down_proj" for the experts too
        stored.target_modules = targets
    return stored


def draw_adapter(model: nn.Module) -> None:
    """On an empty model PEFT drops the adapter that it drew. This draws the same from the same seed."""
    for layer in (layer for layer in model.modules() if isinstance(layer, Linear)):
        for part in (layer.lora_A, layer.lora_B):
            part["default"].to_empty(device="cpu").float().reset_parameters()
        layer.reset_lora_parameters("default", True)


class _FusedLinear(Linear):
    """Computes in the model's dtype, and adds the adapter's term inside its product."""

    def forward(self, inputs: Tensor) -> Tensor:
        if self.disable_adapters:
            return linear(inputs, self.base_layer.weight, self.base_layer.bias)
        rows = inputs.flatten(0, -2)
        down, up = (part["default"].weight.to(rows.dtype) for part in (self.lora_A, self.lora_B))
        low_rank = self.lora_dropout["default"](rows) @ down.T
        base = linear(rows, self.base_layer.weight, self.base_layer.bias)
        return base.addmm_(low_rank, up.T, alpha=self.scaling["default"]).unflatten(0, inputs.shape[:-1])


def set_fused(model: nn.Module, fused: bool) -> None:
    for layer in model.modules():
        if isinstance(layer, Linear) and type(layer.base_layer) is nn.Linear:
            layer.__class__ = _FusedLinear if fused else Linear


@contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """PEFT's own switch also changes requires_grad, which FSDP has already read."""
    layers = [layer for layer in model.modules() if isinstance(layer, Linear)]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def _targets(model: Any, wanted: list[str] | None) -> list[str]:
    inside = {module for block in blocks_of(model) for module in block.modules()}
    names = [name for name, layer in model.named_modules() if layer in inside and type(layer) in (nn.Linear, Conv1D)]
    if wanted in (None, ["all-linear"]):
        return names
    targets = []
    for ending in wanted or ():
        matches = [name for name in names if f".{name}".endswith(f".{ending}")]
        if not matches:
            cure = suggest(ending, {name.rpartition(".")[2] for name in names})
            raise InputError(f'lora.target_modules: the model\'s blocks have no linear layer "{ending}". {cure}')
        targets += matches
    return targets
