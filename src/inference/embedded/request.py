"""One completion, from its prompt to the reason it ended."""

import random
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from inference.embedded.lora import Adapter


@dataclass(eq=False)
class Request:
    prompt_ids: list[int]
    adapter: Adapter | None
    max_tokens: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    cache_salt: str = ""
    should_stop: Callable[[list[int]], bool] = lambda sampled_ids: False

    sampled_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: Future[str] = field(default_factory=Future)  # cancel it to withdraw the request

    def __post_init__(self) -> None:
        self.random = random.Random(self.seed)

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.sampled_ids)

    @property
    def cache_root(self) -> tuple[object, str]:
        """Requests share keys and values only if this is the same."""
        return self.adapter.identity if self.adapter else None, self.cache_salt

    def record(self, token: int, logprob: float) -> None:
        self.sampled_ids.append(token)
        self.logprobs.append(logprob)
        stopped = self.should_stop(self.sampled_ids)
        if stopped or len(self.sampled_ids) >= self.max_tokens:
            with suppress(InvalidStateError):  # withdrawn meanwhile
                self.finish_reason.set_result("stop" if stopped else "length")
