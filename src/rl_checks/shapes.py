"""The shapes of published models, as their config.json states them, for random or fake weights of the real size."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

QWEN = {"vocab_size": 151936, "max_position_embeddings": 32768, "initializer_range": 0.02, "head_dim": 128}


def _shape(kind: str, hidden: int, inner: int, layers: int, heads: int, shared: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    attention = {"num_attention_heads": heads, "num_key_value_heads": shared}
    return QWEN | {"model_type": kind, "tie_word_embeddings": True} | sizes | attention | more


EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
SHAPES = {
    "Qwen2.5-1.5B": _shape("qwen2", 1536, 8960, 28, 12, 2),
    "Qwen3-0.6B": _shape("qwen3", 1024, 3072, 28, 16, 8),
    "Qwen3-4B": _shape("qwen3", 2560, 9728, 36, 32, 8),
    "Qwen3.5-4B": _shape("qwen3_5_text", 2560, 9216, 32, 16, 4, head_dim=256, vocab_size=248320),
    "Qwen3-30B-A3B": _shape("qwen3_moe", 2048, 6144, 48, 32, 4, tie_word_embeddings=False, **EXPERTS),
}


def write_config(name: str, folder: Path, **changes: Any) -> Path:
    """A folder with config.json alone, which is all that the plan and a model on fake tensors need."""
    config = AutoConfig.for_model(**SHAPES[name] | changes, dtype="bfloat16")
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    config.save_pretrained(folder)
    return folder
