"""Several LoRA adapters on one base model, each applied to its own tokens of a pass."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

KEY = re.compile(r"base_model\.model\.(.+)\.lora_A\.weight")


@dataclass(eq=False)
class Adapter:
    name: str
    layers: dict[nn.Module, tuple[Tensor, Tensor]]  # [in, rank] and [rank, out], the scale folded in
    identity: object = field(default_factory=object)  # cached tokens hold on to this, and not to the weights


class AdapterLayers:
    def __init__(self, model: Any) -> None:
        head = model.get_output_embeddings()
        linear = (nn.Linear, Conv1D)
        self._layers = {
            name: each for name, each in model.named_modules() if isinstance(each, linear) and each is not head
        }
        self._dtype = model.dtype
        self._active: list[tuple[Adapter, Tensor | None]] = []
        for layer in self._layers.values():
            layer.register_forward_hook(self._apply)

    def activate(self, adapters: Sequence[Adapter | None], owners: Tensor | None) -> None:
        """For the next pass. Where there are several, `owners` says which of them each token takes."""
        self._active = [
            (adapter, (owners == number)[:, None].to(self._dtype) if owners is not None and len(adapters) > 1 else None)
            for number, adapter in enumerate(adapters)
            if adapter
        ]

    def read(self, name: str, folder: Path) -> Adapter:
        """Reads a PEFT folder. It changes nothing, so it may run while the model does."""
        config = json.loads((folder / "adapter_config.json").read_text())
        tensors = load_file(folder / "adapter_model.safetensors")
        if config.get("use_rslora") or config.get("rank_pattern") or config.get("alpha_pattern"):
            raise ValueError("only plain LoRA with one rank and one alpha is supported")
        layers = {}
        for path in [match[1] for key in tensors if (match := KEY.fullmatch(key))]:
            # A multimodal checkpoint's text model is loaded without its prefix.
            layer = self._layers.get(path) or self._layers.get(path.replace("language_model.", ""))
            down, up = (tensors.pop(f"base_model.model.{path}.lora_{part}.weight") for part in "AB")
            if layer is None:
                raise ValueError(f"the model has no linear layer {path}")
            shape = layer.weight.shape if isinstance(layer, nn.Linear) else layer.weight.T.shape
            if (len(up), down.shape[1]) != shape:
                raise ValueError(f"{path} has another shape in the model")
            place = partial(torch.Tensor.to, device=layer.weight.device, dtype=layer.weight.dtype)
            layers[layer] = place(down.T), place(up.T * (config["lora_alpha"] / config["r"]))
        if tensors:
            raise ValueError(f"{next(iter(tensors))} is not a LoRA tensor of a linear layer")
        return Adapter(name, layers)

    def _apply(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        for adapter, gate in self._active:
            if pair := adapter.layers.get(layer):
                low_rank = inputs[0].flatten(0, -2) @ pair[0]
                output.view(len(low_rank), -1).addmm_(low_rank if gate is None else low_rank * gate, pair[1])
