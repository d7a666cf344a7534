"""Builds the model, and fills it from a folder. Where it is sharded, each rank reads only its own rows."""

from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig

from rl_core.errors import InputError
from rl_core.model.setup import ModelSetup
from rl_core.model.weight_names import name_without_adapter, without_text_prefix
from rl_core.run.checkpoints import ADAPTER_WEIGHTS
from rl_torch.loading import load_model, model_class, with_exact_attention
from rl_torch.model_files import ModelFiles
from trainer.distributed import local_rows, local_shard


def build(
    folder: str, dtype: torch.dtype, device: torch.device, setup: ModelSetup, empty: bool, trust_remote_code: bool
) -> Any:
    """An `empty` model has its parameters on the meta device."""
    if not empty:
        return load_model(folder, dtype, device, setup, trust_remote_code)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    with init_empty_weights(include_buffers=False):
        model = model_class(config, setup).from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    model.tie_weights()
    return with_exact_attention(model)


def base_tensors(model: Any) -> dict[str, Tensor]:
    """Returns the model's parameters and stored buffers, as they would be named without an adapter."""
    tensors = model.state_dict(keep_vars=True)
    return {name_without_adapter(name): tensor for name, tensor in tensors.items() if ".lora_" not in name}


@torch.no_grad()
def fill_model(model: Any, folder: str | Path) -> None:
    """Reads this rank's rows of a sharded model, and the whole of its buffers."""
    with ModelFiles(folder) as stored:
        for name, tensor in base_tensors(model).items():
            if not isinstance(tensor, torch.nn.Parameter):
                tensor.copy_(stored.read(name, model))
                continue
            rows = local_rows(tensor)
            if not rows:  # there are more ranks than rows
                continue
            values = stored.read(name, model, rows)
            if values.shape != local_shard(tensor).shape:
                raise InputError(f"{folder} is of another model, as the shape of {name} shows.")
            local_shard(tensor).copy_(values)


def read_adapter(folder: str | Path, parameters: dict[str, Any]) -> dict[str, Tensor]:
    """Reads an adapter's tensors, which must have just the names and shapes of these parameters."""
    file = Path(folder, ADAPTER_WEIGHTS)
    our_names = {without_text_prefix(name): name for name in parameters}
    stored = {our_names.get(without_text_prefix(name), name): tensor for name, tensor in load_file(file).items()}
    stored_shapes = {(name, tensor.shape) for name, tensor in stored.items()}
    expected_shapes = {(name, parameter.shape) for name, parameter in parameters.items()}
    if stored_shapes != expected_shapes:
        name, _ = min(stored_shapes ^ expected_shapes)
        raise InputError(f"start_from: {file} is for another model or other lora.target_modules, as {name} shows.")
    return stored


def fill(parameters: dict[str, Any], values: dict[str, Tensor]) -> None:
    """Copies this rank's rows of each unsharded tensor in `values` into the parameter of that name."""
    for name, tensor in values.items():
        rows = local_rows(parameters[name])
        local_shard(parameters[name]).copy_(tensor[rows.start : rows.stop])
