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

MAX_LEFT_OUT = 1000  # in a row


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
        """An example that is found wanting only now does not end the run."""
        left_out = 0
        for row in rows:
            try:
                turns, left_out = self._turns(self._data.example(row)), 0
            except InputError as error:
                if (left_out := left_out + 1) >= min(MAX_LEFT_OUT, 2 * self._data.size):
                    raise InputError(f"sft.data: no example can be trained on. The last: {error}") from None
                self._reporter.warn(f"an example is left out: {error}", f"left out: {'max_seq_len' in str(error)}")
            else:
                yield Group("sft", row, [Rollout(turns, 0.0)])

    def _turns(self, example: Example) -> list[Turn]:
        messages, thinking, limit = example.messages, self._config.sampling.enable_thinking, self._config.max_seq_len
        try:
            pairs = [(turn.prompt_ids, turn.sampled_ids) for turn in example.turns] or [
                self._chat.written_turn(messages[:at], messages[at], example.tools, thinking) for at in example.replies
            ]
            length = max(len(prompt_ids) + len(ids) for prompt_ids, ids in pairs)
        except (TemplateError, InputError, LookupError, TypeError, AttributeError, ValueError) as error:
            raise InputError(f"{example.where}: its messages do not suit the chat template: {error}.") from None
        if length > limit:
            raise InputError(f"{example.where} has {length:,} tokens. Raise max_seq_len, which is {limit}.")
        return [Turn(prompt_ids, ids, [0.0] * len(ids), "stop", 0) for prompt_ids, ids in pairs]
