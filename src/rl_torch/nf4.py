"""Keeps a frozen model's linear layers in 4 bits, with bitsandbytes' NF4 and double quantisation, as vLLM does.

bitsandbytes is imported late, since most runs do not need it.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig


class Nf4Linear(nn.Linear):
    """Computes in the dtype of its inputs, and gives them the gradient that the dequantised layer would.

    bitsandbytes' own layer does not always: on some CPUs, one pass without a gradient repacks its weight for good,
    and every later gradient is wrong.
    """

    def __init__(self, packed: Tensor, quant_state: Any, bias: Tensor | None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = quant_state.shape
        self.weight = nn.Parameter(packed, requires_grad=False)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))
        self.quant_state = quant_state

    def forward(self, inputs: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        return matmul_4bit(inputs, self.weight, self.quant_state, bias=self.bias)

    def dequantized(self) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.weight, self.quant_state)


def loading_options(config: Any, device: torch.device) -> dict[str, Any]:
    """Returns the arguments with which `from_pretrained` quantises each layer as it reads it."""
    options: dict[str, Any] = {"device_map": {"": device}}
    if not getattr(config, "quantization_config", None):
        settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        options["quantization_config"] = settings
    return options


def replace_layers(model: Any) -> None:
    """Puts our layer in the place of each of bitsandbytes', on the same memory."""
    from bitsandbytes.nn import Linear4bit

    for name, layer in list(model.named_modules()):
        if isinstance(layer, Linear4bit):
            bias = None if layer.bias is None else layer.bias.data.to(model.dtype)
            model.set_submodule(name, Nf4Linear(layer.weight.data, layer.weight.quant_state, bias))


def dequantize(model: Any) -> None:
    """Turns the model into a plain one that computes the same, and can be saved as such."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Nf4Linear):
            plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            plain.weight = nn.Parameter(layer.dequantized().to(model.dtype))
            plain.bias = layer.bias
            model.set_submodule(name, plain)
    model.hf_quantizer.remove_quantization_config(model)
