"""This module holds what Tercet knows about particular model families. To support another family, start here.

A family is a `model_type` of transformers. A function's `text_config` is the text model's part of config.json,
so the launcher can ask without torch, and the services can pass `rl_torch.layers.text_config_of(model)`.
Whatever is not listed here is found out at start-up, by comparing each fast path with the plain model.
"""

from collections.abc import Mapping
from typing import Any

TextConfig = Mapping[str, Any]

# Some families' configs have these as a property or an alias, which neither config.json nor `to_dict` shows.
COMPUTED_KEYS = ("layer_types", "logit_scale", "logits_scaling", "final_logit_softcapping", "attn_logit_softcapping")
# These overflow in float16, and vLLM refuses them in it.
NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
# These have no norm on queries and keys. The plan takes every other family to have one.
NO_QUERY_NORM = ("llama", "mistral", "qwen2", "phi3", "gemma2")
# These are made for images, and transformers cannot load their text model alone.
VISION_FAMILIES = ("idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
# These see images only if the config asks for that.
OPTIONAL_VISION_FAMILIES = ("qwen3_5", "qwen3_5_moe")
# A mixture's router is the attribute of one of these names, beside `experts`.
ROUTER_NAMES = ("gate", "router")
# Families give their number of experts under one of these keys.
EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
# transformers stacks the experts, and joins two of their matrices. A checkpoint and vLLM have a tensor for each part.
EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# In a mixture of experts vLLM is told to adapt only these layers. The names are those of its fused layers.
VLLM_LORA_TARGETS_BESIDE_EXPERTS = (
    *("qkv_proj", "o_proj", "gate_up_proj", "down_proj"),
    *("q_proj", "fused_qkv_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "kv_b_proj"),  # DeepSeek's latent attention
    *("in_proj_qkvz", "in_proj_ba", "out_proj"),  # Qwen3.5's recurrent layers
)
# Tensors whose names end so stay in fp32 when a model is exported in 16 bits: GLM's routing bias, Qwen3.5's decay.
KEPT_IN_FP32 = ("e_score_correction_bias", "A_log")


def needs_eager_attention(text_config: TextConfig) -> bool:
    """Tells whether the model caps its attention logits, as Gemma 2 does. SDPA would drop the cap."""
    return bool(text_config.get("attn_logit_softcapping"))


def allows_prefix_tree(text_config: TextConfig) -> bool:
    """Tells whether plain attention is the only way in which one position reaches another."""
    layer_types = set(text_config.get("layer_types") or ())
    return layer_types <= {"full_attention", "sliding_attention"} and not needs_eager_attention(text_config)


def logit_scale(text_config: TextConfig) -> float:
    """Returns the factor by which Cohere's and Granite's models multiply the output of their head."""
    return (text_config.get("logit_scale") or 1) / (text_config.get("logits_scaling") or 1)


def logit_cap(text_config: TextConfig) -> float | None:
    """Returns the bound within which Gemma's models keep their logits, by cap * tanh(logits / cap)."""
    return text_config.get("final_logit_softcapping")


def longrope_threshold(text_config: TextConfig) -> int | None:
    """Returns the length beyond which a LongRoPE model, such as Phi-3, encodes all positions of a pass differently."""
    rope = text_config.get("rope_parameters") or text_config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) not in ("longrope", "su"):
        return None
    return rope.get("original_max_position_embeddings") or text_config.get("original_max_position_embeddings")


def recurrent_state_bytes(text_config: TextConfig) -> int:
    """Returns what one of Qwen3.5's recurrent layers keeps for a sequence, counted in fp32. Other families have 0."""
    key_head_size = text_config.get("linear_key_head_dim", 0)
    keys = text_config.get("linear_num_key_heads", 0) * key_head_size
    values = text_config.get("linear_num_value_heads", 0) * text_config.get("linear_value_head_dim", 0)
    matrices = values * key_head_size  # one for each head
    convolution_inputs = (2 * keys + values) * text_config.get("linear_conv_kernel_dim", 4)
    return 4 * (matrices + convolution_inputs)
