"""Builds models with random weights, and a tokenizer of single bytes. Nothing is downloaded."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
END = 257  # the id of <|im_end|>
VOCABULARY = 258
END_OF_TEXT = 258  # Qwen2.5's second stop token
TINY: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,  # the smallest that vLLM takes on a CPU
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,  # with the usual 0.02 every token is about as likely, and errors would not show
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": END,
}
RECURRENT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2, "norm_topk_prob": True}
LATENT = {
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "head_dim": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
# As Qwen2.5's: a head with more rows than the tokenizer has tokens, and sampling defaults that must not be used.
QWEN2 = {"tie_word_embeddings": True, "vocab_size": 320, "hidden_size": 128}  # vLLM ignores its head_dim
QWEN2_GENERATION = {
    "eos_token_id": [END, END_OF_TEXT],
    "do_sample": True,
    "repetition_penalty": 1.1,
    "temperature": 0.7,
    "top_p": 0.8,
    "top_k": 20,
}
# Each kind of tiny model has a model type, and its settings beyond TINY.
KINDS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", QWEN2),
    "qwen3": ("qwen3", {}),
    "qwen3.5": ("qwen3_5_text", RECURRENT),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_experts": 5}),
    "glm4_moe": ("glm4_moe", EXPERTS | {"n_routed_experts": 8, "first_k_dense_replace": 1, "attention_bias": True}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2_moe": ("qwen2_moe", EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 48}),
    "gpt_oss": ("gpt_oss", SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "deepseek_v3": ("deepseek_v3", EXPERTS | LATENT | {"n_routed_experts": 8, "n_group": 1, "topk_group": 1}),
    "olmo3": ("olmo3", SLIDING),
    "gemma2": ("gemma2", SLIDING | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}),
}


def tokenizer(template: str = CHATML) -> Any:
    """Returns a tokenizer with one token for each byte, and ChatML's two special tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template)


def build(kind: str, folder: Path, dtype: torch.dtype = torch.float32, template: str = CHATML, **sizes: Any) -> Path:
    """Saves a random model and its tokenizer, and returns the folder.

    `kind` is one of KINDS, or "qwen3.5-vl", which is Qwen3.5 with a vision tower, as it is published.
    """
    torch.manual_seed(0)
    model = _multimodal_qwen() if kind == "qwen3.5-vl" else _text_model(kind, sizes)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):  # GLM's routing bias starts at zero, which would hide it
            buffer.normal_(std=0.1)
    model_tokenizer = tokenizer(template)
    if kind == "qwen2":
        _add_qwen2_traits(model, model_tokenizer)
    model.to(dtype).save_pretrained(folder)
    model_tokenizer.save_pretrained(folder)
    return Path(folder)


def _text_model(kind: str, sizes: dict[str, Any]) -> Any:
    model_type, family_settings = KINDS[kind]
    settings = TINY | family_settings | sizes
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))


def _multimodal_qwen() -> Any:
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 64}
    head_sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}  # as vLLM's CPU kernel demands
    config = AutoConfig.for_model("qwen3_5", text_config=TINY | RECURRENT | head_sizes, vision_config=vision)
    return AutoModelForImageTextToText.from_config(config)


def _add_qwen2_traits(model: Any, model_tokenizer: Any) -> None:
    model_tokenizer.add_special_tokens({"pad_token": "<|endoftext|>"})
    model.generation_config.update(**QWEN2_GENERATION)
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):  # of queries, keys and values. They start at zero, which would hide them
            torch.nn.init.normal_(parameter, std=0.5)


def random_adapter(model_dir: Path, folder: Path, seed: int, r: int = 4, alpha: int = 8) -> Path:
    """Has PEFT itself save an adapter whose effect is not zero, and returns the folder."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(model_dir, dtype=torch.float32)
    has_experts = any(name.endswith(".experts") for name, _ in model.named_modules())
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"] if has_experts else "all-linear"
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=r, lora_alpha=alpha, target_modules=targets))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    model.save_pretrained(folder)
    return Path(folder)
