"""Loads and saves a model's tokenizer and image processor, as its set-up has changed them.

transformers is imported late, since the orchestrator first decides whether it may import torch.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from jinja2 import TemplateSyntaxError

from rl_core.errors import InputError, suggest
from rl_core.images.decoding import decode
from rl_core.images.store import BadImage
from rl_core.model.setup import PLAIN_MARK, PLAIN_STOP, ModelSetup

_REPLY = "the reply, which no template spells"
_QUESTION = {"role": "user", "content": "the question, which no template spells"}
_ANSWER = {"role": "assistant", "content": _REPLY}
MIN_STOP_CHARACTERS = 3  # a full stop, say, would also end "4.5"


def load_tokenizer(model_dir: str | Path, setup: ModelSetup, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_dir, trust_remote_code=trust_remote_code)
    if setup.chat_template is not None:
        tokenizer.chat_template = setup.chat_template or None
    return tokenizer


def load_processor(model_dir: str | Path, setup: ModelSetup) -> Any:
    """Returns what turns an image into token ids and pixel values. transformers would ignore a misspelt setting."""
    from transformers import AutoProcessor

    settings = setup.image_settings or {}
    processor = AutoProcessor.from_pretrained(model_dir, **settings)
    known = processor.image_processor.valid_kwargs.__annotations__
    for name in settings.keys() - known.keys():
        raise InputError(f'images.processor: this model has no setting "{name}". {suggest(name, known)}')
    return processor


def process_image(processor: Any, picture: Any) -> Any:
    """Returns the tensors of a prompt that is one image and nothing else."""
    try:
        return processor(
            text=[processor.image_token], images=[[picture]], add_special_tokens=False, return_tensors="pt"
        )
    except ValueError as error:
        size = f"{picture.width} x {picture.height}"
        raise BadImage(f"the model's processor refuses an image of {size} pixels: {error}") from None


class ImageLengths:
    """Counts the tokens that a model makes of an image. They depend only on its size."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._by_key: LRUCache[str, int] = LRUCache(2**16)
        self._by_size: LRUCache[tuple[int, int], int] = LRUCache(2**16)

    def of(self, key: str, read: Callable[[str], bytes]) -> int:
        """Raises BadImage for a file that is damaged, or that the processor cannot take."""
        if key not in self._by_key:
            picture = decode(read(key))
            if picture.size not in self._by_size:
                self._by_size[picture.size] = process_image(self._processor, picture)["input_ids"].shape[1]
            self._by_key[key] = self._by_size[picture.size]
        return self._by_key[key]


def end_of_turn(tokenizer: Any) -> str:
    """Returns what the chat template writes after the last reply, without the space around it."""
    _, _, after_reply = _render(tokenizer, [_QUESTION, _ANSWER]).partition(_REPLY)
    return after_reply.strip()


def stop_string(tokenizer: Any) -> str:
    """Returns the text at which a reply must be ended, or "" if the template ends it with a token.

    It is what the template writes after a reply. If that is too short, it goes on to the user's next turn.
    """
    if str(tokenizer.chat_template).startswith(PLAIN_MARK):
        return PLAIN_STOP
    ending = end_of_turn(tokenizer)
    if any(ending.startswith(str(tag)) for tag in tokenizer.added_tokens_decoder.values() if len(str(tag).strip()) > 1):
        return ""
    if len(ending) >= MIN_STOP_CHARACTERS:
        return ending
    before_question, _, _ = _render(tokenizer, [_QUESTION, _ANSWER, _QUESTION]).rpartition(_QUESTION["content"])
    between = before_question.partition(_REPLY)[2].rstrip()
    return re.sub(r"^\s*\n", "\n", between) if len(between.strip()) >= MIN_STOP_CHARACTERS else ""


def check_template(tokenizer: Any) -> None:
    """Raises InputError unless the template renders a question, and shows it."""
    try:
        text = tokenizer.apply_chat_template([_QUESTION], tokenize=False, add_generation_prompt=True)
    except Exception as error:  # a template can raise anything
        line = f", in line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
        raise InputError(f"chat_template fails{line}: {error}") from None
    if _QUESTION["content"] not in text:
        raise InputError("chat_template leaves out what the user says. It must write each message's `content`.")


def _render(tokenizer: Any, chat: list[dict[str, str]]) -> str:
    try:
        return tokenizer.apply_chat_template(chat, tokenize=False)
    except Exception:  # there may be no template, or it may refuse such a chat
        return ""


def save_preprocessing(model_dir: Path, setup: ModelSetup, target: Path, trust_remote_code: bool) -> None:
    """Saves the tokenizer and any processor, so that transformers and vLLM prompt the model as training did."""
    tokenizer = load_tokenizer(model_dir, setup, trust_remote_code)
    if setup.sees_images:
        processor = load_processor(model_dir, setup)
        processor.chat_template = tokenizer.chat_template
        processor.save_pretrained(target)
    if setup.sees_images or setup.chat_template is not None:
        (target / "chat_template.json").unlink(missing_ok=True)  # a processor's, in the older format
    tokenizer.save_pretrained(target)
    if setup.chat_template:
        _stop_at_end_of_turn(tokenizer, model_dir, target)


def _stop_at_end_of_turn(tokenizer: Any, model_dir: Path, target: Path) -> None:
    """A borrowed template may end its turns with a token at which the model's own settings do not stop."""
    name = "generation_config.json"
    settings = json.loads((model_dir / name).read_bytes()) if (model_dir / name).exists() else {}
    stated = settings.get("eos_token_id")
    stop_ids = [*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id]
    ending = end_of_turn(tokenizer)
    stop_ids += [token for token, tag in tokenizer.added_tokens_decoder.items() if ending.startswith(str(tag))]
    settings["eos_token_id"] = [token for token in dict.fromkeys(stop_ids) if token is not None]
    settings.pop("_from_model_config", None)
    (target / name).write_text(json.dumps(settings, indent=2))
