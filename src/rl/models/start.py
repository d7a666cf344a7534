"""Finds the weights that a run starts from, and gives the config what follows from them."""

import json
from pathlib import Path
from typing import Any

from rl.models.bases import base_name
from rl.models.find_weights import StoredAdapter, as_adapter, find_weights
from rl.models.hub import MODEL_CONFIG, fetch_folder, holds_adapter
from rl.models.model_info import ModelInfo, describe_model
from rl.models.setups import trained_setup, with_setup
from rl_core.config import Config, Lora
from rl_core.errors import InputError
from rl_core.run.checkpoints import ADAPTER_CONFIG
from rl_core.run.folder import RunFolder

LORA_VARIANTS = ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern")  # of PEFT, which the trainer lacks
ALL_LAYERS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}  # of most models


def with_base_model(config: Config) -> Config:
    """If `model` names an adapter or a run, returns the config that names its base, and starts from those weights."""
    folder = fetch_folder(config.model, with_weights=False)
    if not (holds_adapter(folder) or RunFolder(folder).is_run):
        return config
    weights = find_weights(config.model)
    adapter = as_adapter(weights)
    if adapter is None:  # a full fine-tune's
        return config.model_copy(update={"model": str(weights)})
    if config.start_from and Path(config.start_from).expanduser().resolve() not in (folder, weights):
        raise InputError(f'model "{config.model}" is an adapter, and start_from names other weights. Keep one.')
    return config.model_copy(update={"model": base_name(adapter), "start_from": str(weights)})


def resolve_start(config: Config) -> tuple[Config, str]:
    """Returns the config with the shape of any adapter that it starts from, and the folder of the weights, or ""."""
    config = with_base_model(config)
    name = config.start_from
    if not name:
        return config, ""
    folder = find_weights(name) if Path(name).expanduser().is_dir() else None
    if folder is None or not (holds_adapter(folder) or (folder / MODEL_CONFIG).exists()):
        raise InputError(f'start_from = "{name}" is not the folder of a run, a checkpoint or a PEFT adapter.')

    adapter = as_adapter(folder)
    if not config.lora.enabled:
        if adapter:
            raise InputError(f'start_from = "{name}" is an adapter. Merge it with `rl export --merge`, and name that.')
        return config, str(folder)
    if adapter is None:
        raise InputError(f'start_from = "{name}" is a whole model. To put an adapter on it, set model = "{folder}".')
    return config.model_copy(update={"lora": _with_shape_of(adapter, config.lora, name)}), str(folder)


def describe_start(config: Config) -> tuple[Config, ModelInfo]:
    """Returns the config and the model as a plan needs them. The weights to start from need not exist yet."""
    config = with_base_model(config)
    start_from = ""
    if config.start_from and Path(config.start_from).expanduser().is_dir():
        config, start_from = resolve_start(config)
    return config, with_setup(
        describe_model(config.model, config.max_seq_len), config, trained_setup(start_from, config.model)
    )


def _with_shape_of(adapter: StoredAdapter, lora: Lora, name: str) -> Lora:
    stored = json.loads((adapter.folder / ADAPTER_CONFIG).read_bytes())
    if any(stored.get(key) for key in LORA_VARIANTS):
        raise InputError(f'start_from = "{name}": only plain LoRA with one rank and one alpha is supported.')
    shape: dict[str, Any] = {"r": adapter.rank, "alpha": float(stored.get("lora_alpha", 8))}
    for key, value in shape.items():
        # A job's config spells out every default, so a value counts as stated only if it is another.
        if getattr(lora, key) not in (value, getattr(Lora(), key)):
            raise InputError(f'start_from = "{name}" has lora.{key} = {value:g}. Remove that key, or set it so.')
    if not lora.target_modules and set(adapter.layer_names()) < ALL_LAYERS:
        shape["target_modules"] = adapter.layer_names()
    return lora.model_copy(update=shape)
