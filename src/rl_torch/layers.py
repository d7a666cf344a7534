"""Finds the layers of a loaded transformers model, and tells what kind they are."""

from typing import Any

from torch import nn

from rl_core.errors import InputError
from rl_core.model_families import COMPUTED_KEYS, TextConfig, allows_prefix_tree


def text_config_of(model: Any) -> TextConfig:
    """Returns a loaded model's config in the form that `rl_core.model_families` takes."""
    config = model.config.get_text_config()
    return config.to_dict() | {key: getattr(config, key, None) for key in COMPUTED_KEYS}


def blocks_of(model: Any) -> list[nn.Module]:
    """Returns the transformer blocks of the text model, and none of a vision tower's."""
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return list(module)
    raise InputError(f"model: cannot find the {count} layers of {type(model).__name__}.")


def routers_of(model: Any) -> list[nn.Module]:
    """Returns the routers of a mixture of experts. A dense model has none."""
    return [module.gate for module in model.modules() if hasattr(module, "experts") and hasattr(module, "gate")]


def takes_trees(model: Any) -> bool:
    """Tells whether the model's family allows a prefix tree, and its code lets us replace its attention."""
    attention_is_replaceable = model._supports_attention_backend and model.config._attn_implementation == "sdpa"
    return attention_is_replaceable and allows_prefix_tree(text_config_of(model))
