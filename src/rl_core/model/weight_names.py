"""Translates the names of a model's tensors, which differ between transformers, PEFT, vLLM and a checkpoint's files.

A multimodal checkpoint such as Qwen3.5 keeps its text model under `language_model.`. transformers loads that text
model without the prefix. vLLM keeps the prefix, and silently ignores an adapter whose names lack it.
The trainer and its stored adapters then use the names without it, and only a copy for a server has it.
A model that sees images is loaded whole, so there all of them have it.
"""

import re

TEXT_MODEL_PREFIX = "language_model."
PEFT_PREFIX = "base_model.model."  # before every name in an adapter's file
_DECODER = f"{PEFT_PREFIX}model."
_LORA_TENSOR = re.compile(rf"{re.escape(PEFT_PREFIX)}(.+)\.lora_A\.weight")


def without_text_prefix(name: str) -> str:
    """Returns the name that a tensor or a layer has when the text model is loaded alone."""
    return name.replace(TEXT_MODEL_PREFIX, "")


def with_text_prefix(adapter_name: str) -> str:
    """Returns the name under which vLLM looks for an adapter's tensor in a multimodal model."""
    if TEXT_MODEL_PREFIX in adapter_name:
        return adapter_name
    return adapter_name.replace(_DECODER, _DECODER + TEXT_MODEL_PREFIX)


def lacks_text_prefix(adapter_name: str) -> bool:
    """Tells whether an adapter's tensor belongs to a block of a text model that was loaded alone."""
    return adapter_name.startswith(f"{_DECODER}layers.")


def name_in_adapter_file(parameter_name: str) -> str:
    """Returns the name under which PEFT stores a LoRA parameter of a loaded model."""
    return PEFT_PREFIX + parameter_name.replace(".default.", ".")


def name_without_adapter(parameter_name: str) -> str:
    """Returns the name that a base weight had before PEFT wrapped its layer."""
    return parameter_name.replace(".base_layer.", ".")


def adapted_layers(adapter_names: list[str]) -> list[str]:
    """Returns the path of each layer that an adapter's tensors belong to."""
    matches = map(_LORA_TENSOR.fullmatch, adapter_names)
    return [match[1] for match in matches if match]


def lora_names(layer: str) -> tuple[str, str]:
    """Returns the names of a layer's two matrices in an adapter's file: the down and the up projection."""
    return f"{PEFT_PREFIX}{layer}.lora_A.weight", f"{PEFT_PREFIX}{layer}.lora_B.weight"


def names_in_checkpoint(name: str, base_model_prefix: str) -> list[str]:
    """Returns the names under which a model's files may hold a tensor of the loaded model, the likeliest first."""
    inner = name.removeprefix(f"{base_model_prefix}.")
    return [name, f"model.{TEXT_MODEL_PREFIX}{inner}", inner, without_text_prefix(name)]


def expert_weight_name(experts_module: str, expert: int, part: str) -> str:
    """Returns the name under which a model's files hold one matrix of one expert."""
    return f"{experts_module}.{expert}.{part}.weight"
