"""Adds an adapter to its base model's weights, for `rl export --merge`, and measures what the result has kept."""

import gc
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from rl_core.run.checkpoints import ADAPTER_WEIGHTS

SAMPLE = "The tide came in at six, and by seven the path to the island was gone. We waited, and counted 14 boats."
MAX_FP32_ERROR = 1e-3


@torch.no_grad()
def main(base: Path, adapter: Path, target: Path, dtype: torch.dtype, trust_remote_code: bool) -> None:
    logging.disable_progress_bar()
    options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": trust_remote_code}
    tokenizer = AutoTokenizer.from_pretrained(base, trust_remote_code=trust_remote_code)
    ids = tokenizer(SAMPLE, return_tensors="pt").input_ids

    model = AutoModelForCausalLM.from_pretrained(base, **options)
    untrained = _logprobs(model, ids)
    model = PeftModel.from_pretrained(model, adapter)
    trained, settings = _logprobs(model, ids), model.peft_config["default"]
    del model
    gc.collect()

    # With any vision tower, so that whatever serves the base model serves this one.
    multimodal = hasattr(AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code), "vision_config")
    model = (AutoModelForImageTextToText if multimodal else AutoModelForCausalLM).from_pretrained(base, **options)
    _add(model, load_file(adapter / ADAPTER_WEIGHTS), settings.lora_alpha / settings.r)
    for weight in model.parameters():
        weight.copy_(weight.to(dtype))
    error, effect = ((each - trained).abs().mean().item() for each in (_logprobs(model, ids), untrained))
    print(f"on a sample text, logprobs differ from the trained model's by {error:.1g}; the base's, by {effect:.1g}")
    if dtype == torch.float32 and not error < MAX_FP32_ERROR:
        sys.exit("error: the merged model is not the trained one.")
    if dtype != torch.float32 and error > effect / 4:
        print("warning: rounding has undone much of the training. Use --dtype float32.", file=sys.stderr)

    model.to(dtype).save_pretrained(target)
    tokenizer.save_pretrained(target)
    for file in base.glob("*processor*.json"):
        shutil.copyfile(file, target / file.name)


def _logprobs(model: Any, ids: Tensor) -> Tensor:
    return model(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])


def _add(model: Any, tensors: dict[str, Tensor], scale: float) -> None:
    """PEFT's own merge would not find the layers of a text model that lies inside a multimodal one."""
    layers = {name.replace("language_model.", ""): layer for name, layer in model.named_modules()}
    for name in [name for name in tensors if name.endswith(".lora_A.weight")]:
        layer = layers[name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")]
        change = scale * tensors[name.replace("lora_A", "lora_B")] @ tensors[name]
        layer.weight += change.T if isinstance(layer, Conv1D) else change


if __name__ == "__main__":
    folders, precision, trust = map(Path, sys.argv[1:4]), getattr(torch, sys.argv[4]), sys.argv[5] == "True"
    main(next(folders), next(folders), next(folders), precision, trust)
