"""Multiplies by frozen weights. On a CPU it uses oneDNN wherever that is faster than torch's default, MKL."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# With AVX2 alone, MKL is the faster by a fifth. But it leaves AMD's AVX-512 unused.
PREPACKS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
MKL_IS_SLOW = PREPACKS and sys.platform == "linux" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
USUAL_ROWS = 64  # of the inputs, for which oneDNN chooses the order of a prepacked weight


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes what `torch.nn.functional.linear` does, but promises a gradient only for `inputs`."""
    if not (MKL_IS_SLOW and _suits_onednn(weight)):
        return nn.functional.linear(inputs, weight, bias)
    if inputs.requires_grad:
        return _OneDnnLinear.apply(inputs, weight, bias)
    return _onednn_linear(inputs, weight, bias)


def prepack(layer: nn.Linear) -> None:
    """Trades the layer's weight for one in the order that oneDNN reads, which matters most for few rows."""
    if not (PREPACKS and _suits_onednn(layer.weight)):
        return
    packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), USUAL_ROWS)
    bias = layer.bias
    layer.forward = lambda inputs: _onednn_linear(inputs, packed, bias)  # type: ignore[method-assign, assignment]
    # The placeholder takes no memory. A model that reads the weight itself gets NaN, and so fails the start-up check.
    placeholder = torch.tensor(torch.nan).expand(layer.weight.shape)
    layer.weight = nn.Parameter(placeholder, requires_grad=False)


def set_weight(module: nn.Module, name: str, value: Tensor) -> None:
    """Overwrites one of the module's tensors. If that is a prepacked weight, the new one is packed too."""
    old = getattr(module, name)
    if isinstance(module, nn.Linear) and name == "weight" and _is_placeholder(old):
        module.weight = nn.Parameter(value.to(old.dtype), requires_grad=False)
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


def _suits_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32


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
