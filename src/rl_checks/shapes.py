"""Lists the shapes of published models, as their config.json states them, for random or fake weights of real size."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "initializer_range": 0.02,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}


def _qwen(
    model_type: str, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, **more: Any
) -> dict[str, Any]:
    return {
        **QWEN_DEFAULTS,
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **more,
    }


SHAPES = {
    "Qwen2.5-1.5B": _qwen("qwen2", hidden=1536, mlp=8960, layers=28, heads=12, kv_heads=2),
    "Qwen3-0.6B": _qwen("qwen3", hidden=1024, mlp=3072, layers=28, heads=16, kv_heads=8),
    "Qwen3-4B": _qwen("qwen3", hidden=2560, mlp=9728, layers=36, heads=32, kv_heads=8),
    "Qwen3-8B": _qwen("qwen3", hidden=4096, mlp=12288, layers=36, heads=32, kv_heads=8, tie_word_embeddings=False),
    "Qwen3-14B": _qwen("qwen3", hidden=5120, mlp=17408, layers=40, heads=40, kv_heads=8, tie_word_embeddings=False),
    "Qwen3.5-4B": _qwen(
        "qwen3_5_text", hidden=2560, mlp=9216, layers=32, heads=16, kv_heads=4, head_dim=256, vocab_size=248320
    ),
    "Qwen3-30B-A3B": _qwen(
        "qwen3_moe", hidden=2048, mlp=6144, layers=48, heads=32, kv_heads=4, tie_word_embeddings=False, **EXPERTS
    ),
}


def write_config(name: str, folder: Path, **changes: Any) -> Path:
    """Writes config.json alone, which is all that the plan and a model on fake tensors need. Returns the folder."""
    settings = SHAPES[name] | changes
    config = AutoConfig.for_model(**settings, dtype="bfloat16")
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    config.save_pretrained(folder)
    return folder
