"""Decides how a model is run: in how many bits, with which chat template, and whether with images.

What the config states comes first. Then comes how the weights that are put on the model were trained, and last what
the model's own files say.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from rl.models.hub import MODEL_CONFIG, fetch_files
from rl.models.model_info import ModelInfo
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.model.families import OPTIONAL_VISION_FAMILIES, VISION_FAMILIES
from rl_core.model.setup import PLAIN_TEMPLATE, SETUP_FILE, TEMPLATE_FILE, ModelSetup
from rl_envs._data.tables import open_text

TOKENIZER_CONFIG = "tokenizer_config.json"
JSON_TEMPLATE_FILES = ("chat_template.json", TOKENIZER_CONFIG)  # the first is a processor's
TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".json", ".txt")
MAX_TEMPLATE_BYTES = 2**20


def trained_setup(weights: Path | str | None, model: str) -> ModelSetup:
    """Returns how the weights were trained. Without any, it is how the model was, if Tercet has trained that."""
    if weights:
        return ModelSetup.of(Path(weights))
    folder = fetch_files(model, [MODEL_CONFIG, SETUP_FILE])  # the Hub's client warns if no file matches
    return ModelSetup.of(folder) if (folder / SETUP_FILE).exists() else ModelSetup()


def with_setup(model: ModelInfo, config: Config, trained: ModelSetup) -> ModelInfo:
    """Returns the model with all of its set-up that a plan needs. That leaves out the chat template."""
    nf4 = _chooses_nf4(model, config, trained)
    image_settings = _image_settings(model, config, trained)
    if nf4 and (refusal := why_not_nf4(model, config, sees_images=image_settings is not None)):
        raise InputError(refusal)
    return replace(model, setup=ModelSetup(nf4=nf4, image_settings=image_settings))


def why_not_nf4(model: ModelInfo, config: Config, sees_images: bool) -> str:
    """Returns "" if the model can be kept in 4 bits."""
    if not config.lora.enabled:
        return "4-bit weights cannot be trained themselves. Use LoRA, or the model in 16 bits."
    if model.experts > 1:
        return f"a {model.model_type} model is a mixture of experts, whose experts NF4 would leave in 16 bits."
    if sees_images or model.model_type in VISION_FAMILIES:
        return "NF4 is not supported for a model with a vision tower. Use it in 16 bits."
    if config.trainer.cpu_offload or config.trainer.copies > 1:
        return "a model in 4 bits cannot be sharded. Remove trainer.cpu_offload and trainer.copies."
    return ""


def with_chat_template(model: ModelInfo, config: Config, trained: ModelSetup) -> ModelInfo:
    """Completes the set-up of a model whose files have been fetched."""
    if config.chat_template:
        template: str | None = _stated_template(config.chat_template)
    elif trained.chat_template is not None:
        template = trained.chat_template
    else:
        template = None if _template_in(model.folder) else PLAIN_TEMPLATE
    return _with_template(model, template)


def with_former_template(model: ModelInfo, trained: ModelSetup) -> ModelInfo:
    """Gives a resumed run the template that it had, even if that was none at all, or its file has changed."""
    return _with_template(model, trained.chat_template)


def say_setup(model: ModelInfo, config: Config, say: Callable[[str], None]) -> None:
    """Tells the user of each choice that changes the model, and that the config does not show."""
    if model.setup.chat_template == PLAIN_TEMPLATE and not config.chat_template:
        say('the model has no chat template, so chats are plain text: "User: ...", and then "Assistant:"')
    if model.setup.nf4 and not config.quantization and not model.quantized_as:
        say("the base model is kept in 4 bits (NF4), as it was when these weights were trained")


def _with_template(model: ModelInfo, template: str | None) -> ModelInfo:
    of_tokenizer = _template_in(model.folder, [TOKENIZER_CONFIG])
    if template is None and (model.setup.sees_images or not of_tokenizer):
        template = _template_in(model.folder) or None  # a processor's may be the only one that shows images
    if template and template == of_tokenizer:
        template = None
    return replace(model, setup=msgspec.structs.replace(model.setup, chat_template=template))


def _chooses_nf4(model: ModelInfo, config: Config, trained: ModelSetup) -> bool:
    if config.quantization == "none" and model.quantized_as:
        raise InputError(f'quantization = "none", but the files of "{config.model}" are quantised. Name the original.')
    if config.quantization == "nf4" and model.quantized_as not in ("", "nf4"):
        raise InputError(f'quantization = "nf4", but "{config.model}" is quantised with {model.quantized_as} already.')
    if config.quantization:
        return config.quantization == "nf4"
    return trained.nf4 or model.quantized_as == "nf4"


def _image_settings(model: ModelInfo, config: Config, trained: ModelSetup) -> dict[str, object] | None:
    if not config.images:
        return trained.image_settings if trained.sees_images or model.model_type not in VISION_FAMILIES else {}
    if not config.images.enabled:
        return None
    if not can_see_images(model):
        known = ", ".join(VISION_FAMILIES + OPTIONAL_VISION_FAMILIES)
        raise InputError(f'[images]: "{config.model}" is of type {model.model_type}. These types see images: {known}.')
    return config.images.processor or trained.image_settings or {}


def can_see_images(model: ModelInfo) -> bool:
    return model.multimodal and model.model_type in VISION_FAMILIES + OPTIONAL_VISION_FAMILIES


def _stated_template(name: str) -> str:
    if name in ("plain", "none"):
        return PLAIN_TEMPLATE if name == "plain" else ""
    if "{%" in name or "{{" in name:
        raise InputError("chat_template holds a template's text. Put that in a file, and name the file.")
    path = Path(name).expanduser()
    try:
        if path.is_file():
            template = _read_template(path)
        elif path.suffix in TEMPLATE_SUFFIXES:
            raise InputError("there is no such file.")
        elif "/" not in name and not path.is_dir():
            raise InputError('name a Jinja file, a model such as OWNER/NAME, "plain" or "none".')
        else:
            template = _template_in(fetch_files(name, [TEMPLATE_FILE, *JSON_TEMPLATE_FILES]))
    except (InputError, OSError, ValueError) as error:
        raise InputError(f'chat_template = "{name}": {error}') from None
    if "messages" not in template:
        raise InputError(f'chat_template = "{name}" holds no chat template, which is Jinja that reads `messages`.')
    return template


def _template_in(folder: Path, json_files: Sequence[str] = JSON_TEMPLATE_FILES) -> str:
    """Returns a model's own template, or "" if it has none."""
    for name in (TEMPLATE_FILE, *json_files):
        try:
            if (folder / name).exists() and (template := _read_template(folder / name)):
                return template
        except ValueError as error:
            raise InputError(f"{folder / name} is damaged: {error}") from None
    return ""


def _read_template(path: Path) -> str:
    if path.suffix != ".json":
        if path.stat().st_size > MAX_TEMPLATE_BYTES:
            raise ValueError("it is larger than the limit of 1 MiB.")
        with open_text(path) as text:
            return text.read()
    settings = json.loads(path.read_bytes())
    if not isinstance(settings, dict):
        raise ValueError("it is no JSON object.")
    template = settings.get("chat_template") or ""
    if isinstance(template, list):  # of several, each with a name
        return next((each["template"] for each in template if each["name"] == "default"), "")
    return template
