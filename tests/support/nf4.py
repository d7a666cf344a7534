"""Makes the plain model that a base in NF4 stands for, with bitsandbytes' two functions alone."""

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from transformers import AutoModelForCausalLM


@torch.no_grad()
def dequantised(model_dir, folder, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(model_dir, dtype=dtype)
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(
                dequantize_4bit(*quantize_4bit(layer.weight, compress_statistics=True, quant_type="nf4"))
            )
    model.save_pretrained(folder)
    return folder
