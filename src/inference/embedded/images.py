"""Expands the placeholders of a request's images, as vLLM does."""

import threading
from typing import Any

from rl_core.errors import InputError
from rl_core.images.store import key_of, read_url
from rl_core.images.tokens import expand_placeholders
from rl_core.model.preprocessing import ImageLengths


class ImageExpander:
    def __init__(self, processor: Any) -> None:
        self._placeholder_id = processor.tokenizer.convert_tokens_to_ids(processor.image_token)
        self._lengths = ImageLengths(processor)
        self._lock = threading.Lock()

    def expand(self, ids: list[int], data_urls: list[str]) -> tuple[list[int], dict[str, bytes]]:
        """Returns the whole prompt, and its images' files by key. It is thread-safe."""
        if ids.count(self._placeholder_id) < len(data_urls) or ids[-1] == self._placeholder_id:
            raise InputError("the prompt needs a placeholder for each image, and must not end in one")
        keyed = [(key_of(data), data) for data in map(read_url, data_urls)]
        files = dict(keyed)
        with self._lock:
            lengths = [(key, self._lengths.of(key, files.__getitem__)) for key, _ in keyed]
        return expand_placeholders(ids, self._placeholder_id, lengths), files
