"""Loads a transformers model as its set-up says. The trainer, the embedded engine and a merge all load it here."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from rl_core.model.families import VISION_FAMILIES, needs_eager_attention
from rl_core.model.setup import ModelSetup
from rl_torch import nf4
from rl_torch.layers import set_text_attention, text_config_of


def model_class(config: Any, setup: ModelSetup) -> Any:
    """Of a model with a vision tower, only the text model is loaded if that is possible and enough."""
    is_whole = setup.sees_images or config.model_type in VISION_FAMILIES
    return AutoModelForImageTextToText if is_whole else AutoModelForCausalLM


def load_model(
    folder: str | Path, dtype: torch.dtype, device: torch.device, setup: ModelSetup, trust_remote_code: bool
) -> Any:
    """Returns the model on the CPU. Only one in 4 bits is on `device`, where it was quantised."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": trust_remote_code}
    if setup.nf4:
        options |= nf4.loading_options(config, device)
    model = model_class(config, setup).from_pretrained(folder, **options)
    if setup.nf4:
        nf4.replace_layers(model)
    return with_exact_attention(model)


def with_exact_attention(model: Any) -> Any:
    """Also turns dropout off, since the sampler has none."""
    if needs_eager_attention(text_config_of(model)):
        set_text_attention(model, "eager")
    return model.eval()
