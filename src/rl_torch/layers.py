"""Finds the layers of a loaded transformers model, and tells what kind they are."""

from typing import Any

from torch import nn

from rl_core.errors import InputError
from rl_core.model.families import COMPUTED_KEYS, ROUTER_NAMES, TextConfig, allows_prefix_tree


def text_config_of(model: Any) -> TextConfig:
    """Returns a loaded model's config in the form that `rl_core.model.families` takes."""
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
    mixtures = [module for module in model.modules() if hasattr(module, "experts")]
    return [getattr(mixture, name) for mixture in mixtures for name in ROUTER_NAMES if hasattr(mixture, name)]


def weights_beside_text_model(model: Any) -> list[nn.Parameter]:
    """Returns the weights of any vision tower, and of what joins it to the text model."""
    if not _has_tower(model):
        return []
    of_text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    return [weight for weight in model.parameters() if weight not in of_text]


def text_attention(model: Any) -> str:
    return model.config.get_text_config()._attn_implementation


def set_text_attention(model: Any, name: str) -> None:
    """Chooses how the text model attends, and leaves any vision tower as it is."""
    (model.get_decoder() if _has_tower(model) else model).set_attn_implementation(name)


def _has_tower(model: Any) -> bool:
    return hasattr(model.config, "vision_config")


def takes_trees(model: Any) -> bool:
    """Tells whether the model's family allows a prefix tree, and its code lets us replace its attention."""
    attention_is_replaceable = model._supports_attention_backend and text_attention(model) == "sdpa"
    return attention_is_replaceable and allows_prefix_tree(text_config_of(model))
