"""Turns examples into groups of one rollout, whose "sampled" tokens are the assistant's, in a seeded order."""

import random
from collections.abc import Iterable, Iterator
from itertools import count, islice

from jinja2 import TemplateError

from orchestrator.chat import Chat
from orchestrator.sft.data import Data, Example
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.events import Reporter
from rl_core.messages import Group, Rollout, Turn

MAX_TOO_LONG = 1000  # in a row


class Supply:
    def __init__(self, config: Config, data: Data, chat: Chat, reporter: Reporter, seen: int) -> None:
        """`seen` is how many training examples the run has passed."""
        assert config.sft
        self._config, self._data, self._chat, self._reporter = config, data, chat, reporter
        rows = random.Random(config.seed).sample(range(data.size), data.size)
        split = min(config.sft.validation_examples, data.size // 10)
        self._held_out, self.training = rows[:split], rows[split:]
        self._order, self.seen = islice(self._passes(), seen, None), seen

    def validation(self) -> list[Group]:
        return list(self._groups(self._held_out))

    def take(self, size: int) -> list[Group]:
        def rows() -> Iterator[int]:
            for row in self._order:
                self.seen += 1
                yield row

        return list(islice(self._groups(rows()), size))

    def _passes(self) -> Iterator[int]:
        for number in count():
            yield from random.Random(f"{self._config.seed}/{number}").sample(self.training, len(self.training))

    def _groups(self, rows: Iterable[int]) -> Iterator[Group]:
        limit, too_long = self._config.max_seq_len, 0
        for row in rows:
            turns = self._turns(example := self._data.example(row))
            length = max(len(turn.prompt_ids) + len(turn.sampled_ids) for turn in turns)
            if length <= limit:
                too_long = 0
                yield Group("sft", row, [Rollout(turns, 0.0)])
                continue
            text = f"{example.where} has {length:,} tokens, more than max_seq_len = {limit}"
            if (too_long := too_long + 1) >= min(MAX_TOO_LONG, 2 * self._data.size):
                raise InputError(f"{text}, and so have all before it. Raise max_seq_len.")
            self._reporter.warn(f"{text}, and is left out.", "too long")

    def _turns(self, example: Example) -> list[Turn]:
        messages, thinking = example.messages, self._config.sampling.enable_thinking
        try:
            pairs = [(turn.prompt_ids, turn.sampled_ids) for turn in example.turns] or [
                self._chat.written_turn(messages[:at], messages[at], example.tools, thinking)
                for at in range(max(example.first_trained, 1), len(messages))
                if messages[at]["role"] == "assistant"
            ]
        except (TemplateError, InputError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{example.where}: its messages do not suit the chat template: {error!r}") from None
        return [Turn(prompt_ids, ids, [0.0] * len(ids), "stop", 0) for prompt_ids, ids in pairs]
