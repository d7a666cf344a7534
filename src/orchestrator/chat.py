"""Between chat messages and token ids."""

import json
import os
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any

from rl_core.errors import InputError
from rl_core.messages import ChatMessage


def import_transformers_without_torch() -> None:
    """transformers imports torch if it can find it, which costs seconds and memory that a tokenizer does not need."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers import AutoTokenizer  # noqa: F401

    del sys.modules["torch"]


class Chat:
    def __init__(self, model_dir: str, enable_thinking: bool | None) -> None:
        from transformers import AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(model_dir)
        self._switches = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._encode = lru_cache(maxsize=256)(self._encode_json)  # a group's rollouts all ask for one prompt
        self.stop_ids = sorted({self._tokenizer.eos_token_id, *_generation_stop_ids(Path(model_dir))} - {None})

    @property
    def ignores_thinking_switch(self) -> bool:
        return bool(self._switches) and "enable_thinking" not in str(self._tokenizer.chat_template)

    def prompt_ids(self, messages: list[ChatMessage]) -> list[int]:
        return self._encode(json.dumps(messages))

    def text_ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def text(self, sampled_ids: list[int]) -> str:
        """What the environment sees: all that was sampled, a stop string included, but no special token."""
        ids = sampled_ids[:-1] if sampled_ids[-1] in self.stop_ids else sampled_ids
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _encode_json(self, serialised: str) -> list[int]:
        messages = [message | {"content": _as_text(message.get("content"))} for message in json.loads(serialised)]
        if all(message["role"] == "text" for message in messages):  # a plain string prompt, for a base model
            return self.text_ids("".join(message["content"] for message in messages))
        if not self._tokenizer.chat_template:
            raise InputError("the model has no chat template, and the prompts are chats. Use an instruct model.")
        return self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **self._switches
        )


def _as_text(content: Any) -> str:
    if not isinstance(content, list):
        return content or ""
    if other := next((part.get("type") for part in content if part.get("type") != "text"), None):
        raise InputError(f'a prompt holds content of type "{other}". Only text is supported.')
    return "".join(part["text"] for part in content)


def _generation_stop_ids(model_dir: Path) -> list[Any]:
    """A chat model often ends its turn with another token than the tokenizer's end of text."""
    path = model_dir / "generation_config.json"
    ids = json.loads(path.read_text()).get("eos_token_id") if path.exists() else None
    return ids if isinstance(ids, list) else [ids]
