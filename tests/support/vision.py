"""Tiny random vision models with real processors, and their logprobs in plain transformers + PEFT."""

import io
import random

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from rl_checks import models, reference
from rl_core.model.setup import ModelSetup

SEEING = ModelSetup(image_settings={})
KINDS = ["idefics3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
IDEFICS_TOKENS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
IDEFICS_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = models.TINY | {"vocab_size": 320, "hidden_size": 128}
TOWER = {"num_heads": 1, "patch_size": 4, "temporal_patch_size": 2, "initializer_range": 0.2}


def build(kind, folder):
    torch.manual_seed(0)
    config, processor = _idefics() if kind == "idefics3" else _qwen(kind)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _idefics():
    tokenizer = models.tokenizer(TEMPLATE.replace("IMAGE", "<image>"))
    tokenizer.add_special_tokens({"extra_special_tokens": IDEFICS_TOKENS})
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "idefics3",
        text_config=TEXT | {"model_type": "llama"},
        vision_config=tower | {"image_size": 16, "patch_size": 4, "initializer_range": 0.2},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
        scale_factor=2,
    )
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    return config, transformers.Idefics3Processor(images, tokenizer, 4, chat_template=tokenizer.chat_template)


def _qwen(kind):
    tokenizer = models.tokenizer(TEMPLATE.replace("IMAGE", "".join(QWEN_TOKENS[index] for index in (0, 2, 1))))
    tokenizer.add_special_tokens({"extra_special_tokens": QWEN_TOKENS})
    names = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(QWEN_TOKENS), strict=True))
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    text = TEXT | {"rope_parameters": rope}
    tower = TOWER | {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 128}
    if kind == "qwen2_vl":
        tower = TOWER | {"depth": 2, "embed_dim": 32, "hidden_size": 128}
    elif kind == "qwen2_5_vl":
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    elif kind == "qwen3_vl":
        tower |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
        rope |= {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
    else:
        text = TEXT | models.RECURRENT
    config = AutoConfig.for_model(kind, text_config=text, vision_config=tower, **ids)
    images = transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 16**2, "longest_edge": 40**2})
    family = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(kind, "Qwen3VL")
    videos = getattr(transformers, family.replace("2_5_", "2") + "VideoProcessor")()
    processor_class = getattr(transformers, f"{family}Processor")
    return config, processor_class(images, tokenizer, videos, chat_template=tokenizer.chat_template)


def picture(seed, size=(40, 24), mode="RGB", kind="PNG", **options):
    """The file of an image of noise."""
    pixels = random.Random(seed).randbytes(size[0] * size[1] * len(mode))
    Image.frombytes(mode, size, pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def load(model_dir, adapter=None):
    model = AutoModelForImageTextToText.from_pretrained(model_dir, dtype=torch.float32)
    return (PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model).eval()


def random_adapter(model_dir, folder):
    torch.manual_seed(0)
    model = load(model_dir)
    in_blocks = [(name, layer) for name, layer in model.named_modules() if "_model.layers." in name]
    targets = [name for name, layer in in_blocks if type(layer) is torch.nn.Linear and "vision" not in name]
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=targets))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    model.save_pretrained(folder)
    return folder


def logprobs(model, processor, turn, images_dir, **sampling):
    """Gives the model one turn with its pixels, as transformers' own documentation does."""
    ids, pictures = [], []
    for token in turn.prompt_ids:
        if token < -1:
            pictures.append(Image.open(images_dir / f"{-2 - token:015x}").convert("RGB"))
            ids += processor(text=processor.image_token, images=pictures[-1:], add_special_tokens=False).input_ids[0]
        elif token >= 0:
            ids.append(token)
    assert len(ids) == len(turn.prompt_ids)
    ids = torch.tensor([ids + turn.sampled_ids])
    inputs = dict(processor.image_processor(pictures, return_tensors="pt")) if pictures else {}
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (ids == model.config.image_token_id).int()
    else:
        inputs = {name: value for name, value in inputs.items() if name.startswith("pixel")}
    logits = model(input_ids=ids, **inputs).logits[0, len(turn.prompt_ids) - 1 : -1]
    return reference.distribution(logits, **sampling)[range(len(logits)), turn.sampled_ids]


def processor_of(model_dir):
    return AutoProcessor.from_pretrained(model_dir)
