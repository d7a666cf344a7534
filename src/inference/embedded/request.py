"""A request is one completion, from its prompt to the reason why it ended."""

import random
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from inference.embedded.lora import Adapter


@dataclass(eq=False)
class Request:
    """The server fills in the settings and waits for `finish_reason`. The engine appends the tokens."""

    prompt_ids: list[int]
    adapter: Adapter | None
    max_tokens: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    cache_salt: str = ""
    should_stop: Callable[[list[int]], bool] = lambda sampled_ids: False
    forced_ids: list[int] = field(default_factory=list)  # are taken instead of sampled ones, to get their logprobs
    images: dict[str, bytes] = field(default_factory=dict)  # the files of the prompt's images, by key
    position_shift: int = 0  # of the tokens after the prompt. The runner sets it

    sampled_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: Future[str] = field(default_factory=Future)  # cancel it to withdraw the request

    def __post_init__(self) -> None:
        self.random = random.Random(self.seed)

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.sampled_ids)

    @property
    def max_length(self) -> int:
        return len(self.prompt_ids) + self.max_tokens

    @property
    def cache_root(self) -> tuple[object, str]:
        """Identifies the weights. Two requests share entries of the KV cache only if this is the same."""
        adapter_identity = self.adapter.identity if self.adapter else None
        return adapter_identity, self.cache_salt

    def append_token(self, token: int, logprob: float) -> None:
        """Adds a sampled token, and finishes the request if that was its last."""
        self.sampled_ids.append(token)
        self.logprobs.append(logprob)
        if self.should_stop(self.sampled_ids):
            self._finish("stop")
        elif len(self.sampled_ids) >= self.max_tokens:
            self._finish("length")

    def _finish(self, reason: str) -> None:
        with suppress(InvalidStateError):  # the client may have withdrawn the request meanwhile
            self.finish_reason.set_result(reason)
