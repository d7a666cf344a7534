import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from rl.models.find_weights import as_adapter

TEXT_ALONE = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"
AS_VLLM_NAMES_IT = "base_model.model.model.language_model.layers.0.mlp.up_proj.lora_A.weight"
VISION = "base_model.model.model.visual.blocks.0.attn.qkv.lora_A.weight"


@pytest.mark.parametrize(
    ("stored", "multimodal", "served"),
    [(TEXT_ALONE, False, TEXT_ALONE), (TEXT_ALONE, True, AS_VLLM_NAMES_IT), (AS_VLLM_NAMES_IT, True, AS_VLLM_NAMES_IT)],
)
def test_only_the_text_layers_of_a_multimodal_model_are_renamed_for_serving(tmp_path, stored, multimodal, served):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "base", "r": 1}))
    tensors = {stored: np.array([[1.0, 2.0]]), VISION: np.array([[3.0]])}
    save_file(tensors, tmp_path / "adapter_model.safetensors", {"format": "pt"})

    name = as_adapter(tmp_path).copy_for_serving(tmp_path, multimodal)

    copied = load_file(tmp_path / name / "adapter_model.safetensors")
    assert {key: tensor.tolist() for key, tensor in copied.items()} == {served: [[1.0, 2.0]], VISION: [[3.0]]}
