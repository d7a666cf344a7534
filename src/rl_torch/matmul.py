"""Products with frozen weights. They go through oneDNN where that is faster than torch's default, MKL."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# With AVX2 alone, MKL is the faster by a fifth. It leaves AMD's AVX-512 unused.
PREPACKS = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
MKL_IS_SLOW = PREPACKS and sys.platform == "linux" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
USUAL_ROWS = 64


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch's, with a gradient for `inputs` alone."""
    if not (MKL_IS_SLOW and _suits_onednn(weight)):
        return nn.functional.linear(inputs, weight, bias)
    return _Linear.apply(inputs, weight, bias) if inputs.requires_grad else _onednn(inputs, weight, bias)


def prepack(layer: nn.Linear) -> None:
    """Trades the layer's weight for one in the order that oneDNN reads, which matters most for few rows."""
    if PREPACKS and _suits_onednn(layer.weight):
        packed, bias = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), USUAL_ROWS), layer.bias
        layer.forward = lambda inputs: _onednn(inputs, packed, bias)  # type: ignore[method-assign, assignment]
        # A model that reads the weight itself gets NaN, and so fails the start-up check.
        layer.weight = nn.Parameter(torch.tensor(torch.nan).expand(layer.weight.shape), requires_grad=False)


def set_weight(module: nn.Module, name: str, value: Tensor) -> None:
    """Also of a layer that is prepacked."""
    old = getattr(module, name)
    if isinstance(module, nn.Linear) and name == "weight" and old.stride() == (0, 0):
        module.weight = nn.Parameter(value.to(old.dtype), requires_grad=False)
        prepack(module)
    else:
        old.copy_(value)


def fp32_logits(hidden: Tensor, head: nn.Linear) -> Tensor:
    """In bf16, logits near 20 would be rounded to steps of 0.125."""
    if hidden.is_cuda and hidden.dtype != torch.float32:
        logits = torch.mm(hidden.flatten(0, -2), head.weight.T, out_dtype=torch.float32).unflatten(0, hidden.shape[:-1])
    else:
        logits = linear(hidden.float(), head.weight.float())
    return logits if head.bias is None else logits + head.bias


def _suits_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        return _onednn(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _onednn(gradient, context.saved_tensors[0].T, None), None, None
