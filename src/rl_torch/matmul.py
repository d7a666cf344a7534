"""Multiplies by frozen weights. On a CPU it uses oneDNN or FBGEMM wherever that beats torch's default, MKL."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# With AVX2 alone, MKL is the faster by a fifth. But it leaves AMD's AVX-512 unused.
PREPACKS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
MKL_IS_SLOW = PREPACKS and sys.platform == "linux" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
USUAL_ROWS = 64  # of the inputs, for which oneDNN chooses the order of a prepacked weight
# Decoding a few rows waits for the weights to come from memory. FBGEMM keeps them in fp16, and computes in fp32.
PACKS_IN_FP16 = "fbgemm" in torch.backends.quantized.supported_engines
BITS_THAT_FP16_LACKS = 2**13 - 1  # the low end of an fp32 significand

Product = Callable[[Tensor], Tensor]  # from a layer's inputs to its outputs


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes what `torch.nn.functional.linear` does, but promises a gradient only for `inputs`."""
    if not (MKL_IS_SLOW and _is_fp32_on_cpu(weight)):
        return nn.functional.linear(inputs, weight, bias)
    if inputs.requires_grad:
        return _OneDnnLinear.apply(inputs, weight, bias)
    return _onednn_linear(inputs, weight, bias)


def prepack(layer: nn.Linear) -> None:
    """Trades the layer's weight for one in the form that a faster library reads, which matters most for few rows."""
    if not _is_fp32_on_cpu(layer.weight):
        return
    if PREPACKS:
        product = _prepacked_for_onednn(layer.weight.detach(), layer.bias)
    elif PACKS_IN_FP16 and _fits_fp16(layer.weight):
        product = _prepacked_for_fbgemm(layer.weight.detach(), layer.bias)
    else:
        return
    layer.forward = product  # type: ignore[method-assign, assignment]
    # The placeholder takes no memory. A model that reads the weight itself gets NaN, and so fails the start-up check.
    placeholder = torch.tensor(torch.nan).expand(layer.weight.shape)
    layer.weight = nn.Parameter(placeholder, requires_grad=False)


def set_weight(module: nn.Module, name: str, value: Tensor) -> None:
    """Overwrites one of the module's tensors. If that is a prepacked weight, the new one is packed if it can be."""
    old = getattr(module, name)
    if isinstance(module, nn.Linear) and name == "weight" and _is_placeholder(old):
        del module.forward  # which holds the old weight
        module.weight = nn.Parameter(value.to(old.dtype, copy=True), requires_grad=False)
        prepack(module)
    else:
        old.copy_(value)


def fp32_logits(hidden: Tensor, head: nn.Linear) -> Tensor:
    """Applies the head with an output in fp32. In bf16, logits near 20 would be rounded to steps of 0.125."""
    if hidden.is_cuda and hidden.dtype != torch.float32:
        logits = torch.mm(hidden.flatten(0, -2), head.weight.T, out_dtype=torch.float32)
        logits = logits.unflatten(0, hidden.shape[:-1])
    else:
        logits = linear(hidden.float(), head.weight.float())
    if head.bias is None:
        return logits
    return logits + head.bias


def _is_placeholder(weight: Tensor) -> bool:
    return weight.stride() == (0, 0)


def _is_fp32_on_cpu(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32


def _fits_fp16(weight: Tensor) -> bool:
    """Tells whether fp16 has every digit of an fp32 weight, as it does if the model was published in 16 bits.

    Only numbers below fp16's normal range are then rounded, by at most 3e-8.
    """
    return (weight.view(torch.int32) & BITS_THAT_FP16_LACKS).max().item() == 0


def _prepacked_for_fbgemm(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.quantized.linear_prepack_fp16(weight)

    def product(inputs: Tensor) -> Tensor:
        outputs = torch.ops.quantized.linear_dynamic_fp16(inputs, packed)
        return outputs if bias is None else outputs.add_(bias)

    return product


def _prepacked_for_onednn(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_ROWS)
    return lambda inputs: _onednn_linear(inputs, packed, bias)


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    """Gives oneDNN's product a backward pass, for the inputs alone."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        return _onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = context.saved_tensors
        return _onednn_linear(gradient, weight.T, None), None, None
