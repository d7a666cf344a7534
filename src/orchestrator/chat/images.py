"""This module puts a chat's images into its prompt: first as marks in its text, and then as token ids."""

from functools import lru_cache
from typing import Any

from orchestrator.chat.turn_tokens import IMAGE_MARKER
from orchestrator.worker.protocol import Json
from rl_core.errors import InputError
from rl_core.images import tokens
from rl_core.images.decoding import data_url
from rl_core.images.store import ImageStore, image_urls, referenced_key
from rl_core.images.tokens import ServerPrompt
from rl_core.model.preprocessing import ImageLengths

NO_VISION = (
    "a prompt holds an image, and the model sees none. Use a vision model, such as SmolVLM or Qwen3-VL. "
    "For Qwen3.5, add an [images] table."
)


class PromptImages:
    """Knows how many tokens each image takes, and how a server is to be shown it."""

    def __init__(self, processor: Any, store: ImageStore) -> None:
        self.store = store
        self.placeholder: str = processor.image_token
        self.placeholder_id: int = processor.tokenizer.convert_tokens_to_ids(self.placeholder)
        self._lengths = ImageLengths(processor)
        self._data_url = lru_cache(maxsize=32)(lambda key: data_url(store.read(key)))

    def as_parts(self, message: Json, always: bool) -> Json:
        """Turns each image's mark into the part that a template knows. Some want parts `always`, even for text."""
        content = message["content"]
        if not isinstance(content, str) or not (always or IMAGE_MARKER in content):
            return message
        parts: list[Json] = []
        for number, text in enumerate(content.split(IMAGE_MARKER)):
            if number:
                parts.append({"type": "image"})
            if text or not content:
                parts.append({"type": "text", "text": text})
        return message | {"content": parts}

    def expand(self, ids: list[int], messages: list[Json]) -> list[int]:
        """Replaces each placeholder by the tokens of the next of the messages' images."""
        keys = [referenced_key(url) for url in image_urls(messages)]
        if ids.count(self.placeholder_id) != len(keys):
            raise InputError("the chat template leaves out an image. It may take them only in the user's messages.")
        lengths = [(key, self._lengths.of(key, self.store.read)) for key in keys]
        return tokens.expand_placeholders(ids, self.placeholder_id, lengths)

    def for_server(self, ids: list[int]) -> ServerPrompt:
        data_urls = [(span.key, self._data_url(span.key)) for span in tokens.image_spans(ids)]
        return ServerPrompt(tokens.with_placeholders(ids, self.placeholder_id), data_urls)

    def is_ambiguous(self, ids: list[int]) -> bool:
        """Tells whether the model has itself sampled a placeholder before an image, where a server would put that."""
        spans = tokens.image_spans(ids)
        return bool(spans) and self.placeholder_id in ids[: spans[-1].start]
