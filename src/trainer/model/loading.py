"""Builds the model, and fills it from a folder. Where it is sharded, each rank reads only its own rows."""

from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from rl_core.errors import InputError
from rl_core.run.checkpoints import ADAPTER_WEIGHTS
from rl_torch.stored import Stored
from trainer.distributed import local, own_rows


def build(folder: str, dtype: torch.dtype, empty: bool, trust_remote_code: bool) -> Any:
    """An `empty` model has its parameters on the meta device."""
    if empty:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        with init_empty_weights(include_buffers=False):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
        model.tie_weights()
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, trust_remote_code=trust_remote_code)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # SDPA would drop the cap
    return model.eval()  # the sampler has no dropout, so the base must have none


def own_tensors(model: Any) -> dict[str, Tensor]:
    """The model's parameters and stored buffers, without any adapter's, under their names without one."""
    tensors = model.state_dict(keep_vars=True)
    return {name.replace(".base_layer.", "."): tensor for name, tensor in tensors.items() if ".lora_" not in name}


@torch.no_grad()
def fill_model(model: Any, folder: str | Path) -> None:
    with Stored(folder) as stored:
        for name, tensor in own_tensors(model).items():
            if not isinstance(tensor, torch.nn.Parameter):
                tensor.copy_(stored.read(name, model))
            elif rows := own_rows(tensor):
                if (values := stored.read(name, model, rows)).shape != local(tensor).shape:
                    raise InputError(f"{folder} is of another model, as the shape of {name} shows.")
                local(tensor).copy_(values)


def read_adapter(folder: str | Path, shards: dict[str, Any]) -> dict[str, Tensor]:
    file = Path(folder, ADAPTER_WEIGHTS)
    stored = {name.replace(".language_model.", "."): tensor for name, tensor in load_file(file).items()}
    shapes = [{(name, tensor.shape) for name, tensor in each.items()} for each in (stored, shards)]
    if odd := shapes[0] ^ shapes[1]:
        raise InputError(
            f"start_from: {file} is for another model or other lora.target_modules, as {min(odd)[0]} shows."
        )
    return stored


def fill(shards: dict[str, Any], whole: dict[str, Tensor]) -> None:
    for name, shard in shards.items():
        rows = own_rows(shard)
        local(shard).copy_(whole[name][rows.start : rows.stop])
