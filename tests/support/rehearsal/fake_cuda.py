"""A CUDA device whose tensors have a shape, a dtype and a device, but no values. CPU tensors stay real.

An operation that mixes devices, dtypes or shapes fails as it would on a GPU. What is read back is all ones.
"""

import os
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = torch.device("cuda", 0)
aten = torch.ops.aten


class FakeCuda(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._fakes = FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented
        if torch._guards.active_fake_mode():  # DTensor works out its shapes with fake tensors of its own
            return function(*args, **kwargs)
        target = getattr(kwargs.get("device"), "type", None)
        if args and isinstance(args[0], FakeTensor):
            if function is aten._local_scalar_dense.default:
                return torch.ones((), dtype=args[0].dtype).item()
            if function is aten._to_copy.default and target == "cpu":
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        with self._fakes if target == "cuda" else nullcontext():
            return function(*args, **kwargs)


class Stream:
    """It stands for an event too. FSDP only orders work with them."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        return lambda *_, **__: self


@torch.no_grad()
def convert_module(root, convert, recurse=True):
    """Stands in for Module._apply, whose swapping of tensors fails on fake ones. Tied weights stay tied."""
    converted = {}
    for module in root.modules() if recurse else [root]:
        for tensors in (module._parameters, module._buffers):
            for name, old in tensors.items():
                if old is not None and old not in converted:
                    new = convert(old)
                    is_new_parameter = new is not old and tensors is module._parameters
                    converted[old] = torch.nn.Parameter(new, old.requires_grad) if is_new_parameter else new
                tensors[name] = converted.get(old)
    return root


def tensor_on_any_device(data, *, device=None, real=torch.tensor, **options):
    """torch's own would copy to the device behind the back of any mode."""
    return real(data, **options).to(device)


def efficient_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
):
    """The kernel that SDPA takes on a GPU without FlashAttention. SDPA's own choice would ask the real driver."""
    assert not enable_gqa
    bias = None if attn_mask is None else attn_mask.expand(*query.shape[:3], -1)
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, 0.0, is_causal, scale=scale)[0]


@contextmanager
def fake_cuda(capability):
    stand_ins = {
        "_lazy_init": lambda: None,
        "is_available": lambda: False,
        "manual_seed_all": lambda seed: None,
        "is_initialized": lambda: True,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "get_device_capability": lambda device=None: capability,
        "Stream": Stream,
        "Event": Stream,
        "current_stream": Stream,
        "stream": lambda stream: nullcontext(),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **stand_ins))
        stack.enter_context(patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor))
        stack.enter_context(patch.object(torch, "tensor", tensor_on_any_device))
        stack.enter_context(patch.object(torch.nn.Module, "_apply", convert_module))
        stack.enter_context(patch.object(torch.nn.functional, "scaled_dot_product_attention", efficient_attention))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        torch._C._ensureCUDADeviceGuardSet()  # while torch counts no device, this makes streams do nothing
        stack.enter_context(patch.dict(os.environ, FAKE_TORCH_DEVICES="8"))  # as many as those streams claim
        stack.enter_context(FakeCuda())
        yield
