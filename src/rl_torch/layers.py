"""What a transformers model's layers are like."""

from typing import Any

from torch import nn

from rl_core.errors import InputError


def blocks_of(model: Any) -> list[nn.Module]:
    """The text model's layers. A vision tower's are left alone."""
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return list(module)
    raise InputError(f"model: cannot find the {count} layers of {type(model).__name__}.")


def routers_of(model: Any) -> list[nn.Module]:
    """Of a mixture of experts."""
    return [module.gate for module in model.modules() if hasattr(module, "experts") and hasattr(module, "gate")]


def takes_trees(model: Any) -> bool:
    """Whether attention is the only way that one position reaches another, and of a kind that we implement."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    return (
        model._supports_attention_backend
        and model.config._attn_implementation == "sdpa"
        and kinds <= {"full_attention", "sliding_attention"}
    )
