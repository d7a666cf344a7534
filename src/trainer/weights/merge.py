"""Adds an adapter to its base model's weights, for `rl export --merge`, and measures what the result has kept."""

import gc
import shutil
import sys
from logging import ERROR, getLogger
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from peft import PeftModel
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from rl_core.model.preprocessing import load_tokenizer, save_preprocessing
from rl_core.model.setup import ModelSetup
from rl_core.model.weight_names import adapted_layers, lora_names, without_text_prefix
from rl_core.run.checkpoints import ADAPTER_WEIGHTS
from rl_torch import nf4
from rl_torch.loading import load_model

SAMPLE = "The tide came in at six, and by seven the path to the island was gone. We waited, and counted 14 boats."
MAX_FP32_ERROR = 1e-3


@torch.no_grad()
def main(base: Path, adapter: Path, target: Path, dtype: torch.dtype, trust_remote_code: bool) -> None:
    logging.disable_progress_bar()
    getLogger("bitsandbytes").setLevel(ERROR)  # PEFT imports it, and it then advertises a kernel that we do not use
    setup = ModelSetup.of(adapter)
    ids = load_tokenizer(base, setup, trust_remote_code)(SAMPLE, return_tensors="pt").input_ids

    model = _plain_base(base, setup, trust_remote_code)
    untrained = _logprobs(model, ids)
    model = PeftModel.from_pretrained(model, adapter)
    trained = _logprobs(model, ids)
    peft_config = model.peft_config["default"]
    del model
    gc.collect()

    # Any vision tower is kept, so that whatever serves the base model serves this one.
    multimodal = hasattr(AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code), "vision_config")
    model = _plain_base(base, replace(setup, image_settings={}) if multimodal else setup, trust_remote_code)
    _add_adapter_to_weights(model, load_file(adapter / ADAPTER_WEIGHTS), peft_config.lora_alpha / peft_config.r)
    for weight in model.parameters():
        weight.copy_(weight.to(dtype))

    error = (_logprobs(model, ids) - trained).abs().mean().item()
    effect = (untrained - trained).abs().mean().item()
    print(f"on a sample text, logprobs differ from the trained model's by {error:.1g}; the base's, by {effect:.1g}")
    if dtype == torch.float32 and not error < MAX_FP32_ERROR:
        sys.exit("error: the merged model is not the trained one.")
    if dtype != torch.float32 and error > effect / 4:
        print("warning: rounding has undone much of the training. Use --dtype float32.", file=sys.stderr)

    model.to(dtype).save_pretrained(target)
    for file in base.glob("*processor*.json"):
        shutil.copyfile(file, target / file.name)
    save_preprocessing(base, setup, target, trust_remote_code)


def _plain_base(base: Path, setup: ModelSetup, trust_remote_code: bool) -> Any:
    """Returns the base in fp32. An adapter that was trained on 4 bits belongs on those weights, not on the original."""
    model = load_model(base, torch.float32, torch.device("cpu"), setup, trust_remote_code)
    if setup.nf4:
        nf4.dequantize(model)
    return model


def _logprobs(model: Any, ids: Tensor) -> Tensor:
    return model(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])


def _add_adapter_to_weights(model: Any, tensors: dict[str, Tensor], scale: float) -> None:
    """PEFT's own merge would not find the layers of a text model that lies inside a multimodal one."""
    layers = {without_text_prefix(path): layer for path, layer in model.named_modules()}
    for path in adapted_layers(list(tensors)):
        down_name, up_name = lora_names(path)
        change = scale * tensors[up_name] @ tensors[down_name]
        layer = layers[without_text_prefix(path)]
        layer.weight += change.T if isinstance(layer, Conv1D) else change


if __name__ == "__main__":
    base, adapter, target, dtype, trust_remote_code = sys.argv[1:]
    main(Path(base), Path(adapter), Path(target), getattr(torch, dtype), trust_remote_code == "True")
