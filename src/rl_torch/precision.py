"""Gives 16-bit models fast matrix products on any CPU, and measures how much error their rounding explains."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

SIXTEEN_BITS = (torch.bfloat16, torch.float16)
# The CPU instructions with which torch multiplies each dtype at full speed.
NATIVE_INSTRUCTIONS = {torch.bfloat16: ("amx_bf16", "avx512_bf16"), torch.float16: ("amx_fp16",)}


@contextmanager
def fast_cpu_products(device: str, dtype: torch.dtype) -> Iterator[None]:
    """Multiplies 16-bit matrices in fp32 and rounds the product, on a CPU that has no instructions for them.

    torch's kernels also sum in fp32, so the values are the same but for the order of the sum. They take up to
    30 times as long. The replacement holds for the whole process, backward passes included.
    """
    if device != "cpu" or dtype not in SIXTEEN_BITS or _is_native(dtype):
        yield
        return
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # torch warns that its kernels are replaced
            for name in ("mm", "addmm", "bmm"):
                library.impl(name, partial(_in_fp32, getattr(torch, name)), "CPU")
            library.impl("addmm_", _addmm_in_place, "CPU")
        yield


def _is_native(dtype: torch.dtype) -> bool:
    return any(torch.cpu.get_capabilities().get(name) for name in NATIVE_INSTRUCTIONS[dtype])


def _in_fp32(product: Any, *operands: Tensor, **factors: float) -> Tensor:
    dtype = operands[0].dtype
    if dtype in SIXTEEN_BITS:
        operands = tuple(operand.float() for operand in operands)
    # With `out`, torch runs another kernel than the one that we have replaced.
    out = operands[0].new_empty(0)
    return product(*operands, **factors, out=out).to(dtype)


def _addmm_in_place(target: Tensor, left: Tensor, right: Tensor, **factors: float) -> Tensor:
    return target.copy_(_in_fp32(torch.addmm, target, left, right, **factors))


@contextmanager
def other_rounding(model: Any) -> Iterator[None]:
    """Moves the embeddings by about one step of their dtype, so that every later operation rounds differently.

    How far that moves a result is how far two correct implementations may differ, on this model in this dtype.
    """

    def nudge(layer: nn.Module, inputs: Any, embeddings: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        steps = torch.randint(-1, 2, embeddings.shape, generator=generator)  # each is -1, 0 or 1
        factors = 1 + steps.to(embeddings.device) * torch.finfo(embeddings.dtype).eps
        return (embeddings * factors).to(embeddings.dtype)

    with model.get_input_embeddings().register_forward_hook(nudge):
        yield
