"""Serves several LoRA adapters on one base model. In a forward pass, each token takes the adapter of its request."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rl_core.model.weight_names import adapted_layers, lora_names, without_text_prefix
from rl_core.run.checkpoints import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from rl_torch.layers import weights_beside_text_model


class LoraMatrices(NamedTuple):
    """What an adapter adds to one layer's output is `inputs @ down @ up`."""

    down: Tensor  # [in, rank]
    up: Tensor  # [rank, out], already multiplied by alpha / rank


@dataclass(eq=False)
class Adapter:
    name: str
    layers: dict[nn.Module, LoraMatrices]
    identity: object = field(default_factory=object)  # cached tokens hold on to this, and not to the weights


class AdapterLayers:
    """Hooks the text model's linear layers but for the head, and adds the active adapters' terms to their outputs."""

    def __init__(self, model: Any) -> None:
        self._dtype = model.dtype
        self._device = model.device
        # Each adapter comes with a mask of its tokens, as [tokens, 1], or with None if it has them all.
        self._active: list[tuple[Adapter, Tensor | None]] = []
        self._layers: dict[str, nn.Linear | Conv1D] = {}
        left_out = {model.get_output_embeddings().weight, *weights_beside_text_model(model)}
        for path, layer in model.named_modules():
            if isinstance(layer, (nn.Linear, Conv1D)) and layer.weight not in left_out:
                self._layers[without_text_prefix(path)] = layer
                layer.register_forward_hook(self._add_active_adapters)

    def activate(self, adapters: Sequence[Adapter | None], adapter_of_token: Tensor | None) -> None:
        """Chooses the adapters of the next pass, where None is the base model.

        If there are several, `adapter_of_token` holds each token's index into `adapters`.
        """
        self._active = []
        for index, adapter in enumerate(adapters):
            if adapter is None:
                continue
            mask = None
            if adapter_of_token is not None and len(adapters) > 1:
                mask = (adapter_of_token == index)[:, None].to(self._dtype)
            self._active.append((adapter, mask))

    def read(self, name: str, folder: Path) -> Adapter:
        """Reads a PEFT folder. It changes nothing, so it may run while the model does."""
        config = json.loads((folder / ADAPTER_CONFIG).read_text())
        tensors = load_file(folder / ADAPTER_WEIGHTS)
        if config.get("use_rslora") or config.get("rank_pattern") or config.get("alpha_pattern"):
            raise ValueError("only plain LoRA with one rank and one alpha is supported")

        layers: dict[nn.Module, LoraMatrices] = {}
        for path in adapted_layers(list(tensors)):
            down_name, up_name = lora_names(path)
            down = tensors.pop(down_name)  # [rank, in]
            up = tensors.pop(up_name)  # [out, rank]
            layer = self._find_layer(path, in_features=down.shape[1], out_features=up.shape[0])
            scale = config["lora_alpha"] / config["r"]
            layers[layer] = LoraMatrices(
                down.T.to(self._device, self._dtype), (up.T * scale).to(self._device, self._dtype)
            )
        if tensors:
            raise ValueError(f"{next(iter(tensors))} is not a LoRA tensor of a linear layer")
        return Adapter(name, layers)

    def _find_layer(self, path: str, in_features: int, out_features: int) -> nn.Linear | Conv1D:
        layer = self._layers.get(without_text_prefix(path))
        if layer is None:
            raise ValueError(f"the model has no linear layer {path}")
        shape = (layer.in_features, layer.out_features) if isinstance(layer, nn.Linear) else (layer.nx, layer.nf)
        if shape != (in_features, out_features):
            raise ValueError(f"{path} has another shape in the model")
        return layer

    def _add_active_adapters(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        for adapter, mask in self._active:
            matrices = adapter.layers.get(layer)
            if matrices is None:
                continue
            low_rank = inputs[0].flatten(0, -2) @ matrices.down  # [tokens, rank]
            if mask is not None:
                low_rank = low_rank * mask
            output.view(len(low_rank), -1).addmm_(low_rank, matrices.up)
