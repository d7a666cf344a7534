"""This module splits SFT's examples into training and validation, and tokenizes them in a seeded order.

The trainer takes groups, so an example becomes a group of one rollout, whose "sampled" tokens are the assistant's.
"""

import hashlib
import random
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice

import msgspec
import numpy as np
from jinja2 import TemplateError

from orchestrator.chat.images import NO_VISION
from orchestrator.chat.template import ChatTemplate
from orchestrator.sft.data import SftExample
from orchestrator.sft.store import ExampleStore
from rl_core.config import Config
from rl_core.config.sft import Sft
from rl_core.errors import InputError
from rl_core.events import Reporter
from rl_core.images.store import image_urls
from rl_core.messages import Group, Rollout, Turn
from rl_envs._data import splits

MAX_LEFT_OUT_IN_A_ROW = 1000
TEMPLATE_TOKENS = 1024  # more than a chat template adds to a chat, beyond what JSON adds to it


class SftBatches:
    """Gives the training examples epoch after epoch, and leaves out those that cannot be trained on."""

    def __init__(
        self,
        config: Config,
        examples: Iterable[SftExample],
        chat: ChatTemplate,
        reporter: Reporter,
        seen: int,
        split_rule: str,
    ) -> None:
        """`seen` is how many training examples the run has already passed."""
        assert config.sft
        self._seed = config.seed
        self._max_seq_len = config.max_seq_len
        self._thinking = config.sampling.enable_thinking
        self._chat = chat
        self._reporter = reporter

        self._store = ExampleStore()
        self._hashes = array("Q")  # of each row's inputs
        self._unusable_rows: set[int] = set()
        self._first_problem = ""
        self._read(examples)

        self.training_rows, held_out_rows = self._split(config.sft, split_rule)
        self.held_out_count = len(held_out_rows)
        self._validation_rows = held_out_rows[: config.sft.validation_examples]
        if not self.training_rows:
            raise InputError(f"sft.data: no example can be trained on. The first: {self._first_problem}")
        if self._unusable_rows:
            share = f"{len(self._unusable_rows):,} of the {len(self._store):,} examples"
            reporter.write("caveat", f"{share} are left out. The first: {self._first_problem}")

        self.seen = seen
        self._upcoming_rows = islice(self._shuffled_epochs(), seen, None)

    def take(self, size: int) -> list[Group]:
        """Returns the next `size` training examples."""
        return list(islice(self._groups(self._next_rows()), size))

    def validation(self) -> list[Group]:
        return list(self._groups(self._validation_rows))

    def fingerprints(self) -> dict[str, str]:
        return {"train": self._fingerprint(self.training_rows), "eval": self._fingerprint(self._validation_rows)}

    def _fingerprint(self, rows: Iterable[int]) -> str:
        digest = hashlib.sha256()
        for row in sorted(rows):
            example = self._store[row]
            digest.update(msgspec.json.encode([example.messages, example.tools]))
        return digest.hexdigest()[:16]

    def _read(self, examples: Iterable[SftExample]) -> None:
        for row, example in enumerate(examples):
            self._store.append(self._with_stored_images(example))
            self._hashes.append(example.hash_of_inputs)
            try:
                if not self._surely_fits(example):
                    self._tokenize(example)
            except InputError as error:
                self._unusable_rows.add(row)
                self._first_problem = self._first_problem or str(error)
            self._reporter.progress(f"reading the data: {row + 1:,} rows")

    def _with_stored_images(self, example: SftExample) -> SftExample:
        if not image_urls(example.messages):
            return example
        if not self._chat.images:
            raise InputError(f"{example.where}: {NO_VISION}")
        example.messages = self._chat.images.store.with_references(example.messages)
        return example

    def _surely_fits(self, example: SftExample) -> bool:
        """A token is at least a byte, so a short and simple example needs no tokenizing to be known to fit."""
        if example.tools or example.turns or len(example.messages) - example.first_trained > 2:
            return False
        if image_urls(example.messages):
            return False
        return len(msgspec.json.encode(example.messages)) + TEMPLATE_TOKENS <= self._max_seq_len

    def _split(self, settings: Sft, rule: str) -> tuple[list[int], list[int]]:
        """Returns the usable rows for training, and those that are held out."""
        if rule == splits.DRAWN:
            training, held_out = _split_at_random(len(self._store), settings.validation_examples, self._seed)
        else:
            fraction = settings.held_out_fraction if settings.validation_examples else 0
            training, held_out = _split_by_hash(self._hashes, fraction)
        training = [row for row in training if row not in self._unusable_rows]
        held_out = [row for row in held_out if row not in self._unusable_rows]
        if not training:  # a few rows may all fall on one side
            return held_out, []
        return training, held_out

    def _shuffled_epochs(self) -> Iterator[int]:
        for epoch in count():
            rng = random.Random(f"{self._seed}/{epoch}")
            yield from rng.sample(self.training_rows, len(self.training_rows))

    def _next_rows(self) -> Iterator[int]:
        for row in self._upcoming_rows:
            self.seen += 1
            yield row

    def _groups(self, rows: Iterable[int]) -> Iterator[Group]:
        """Yields a group for each row. An example that the template refuses only now does not end the run."""
        left_out_in_a_row = 0
        for row in rows:
            try:
                turns = self._tokenize(self._store[row])
            except InputError as error:
                left_out_in_a_row += 1
                if left_out_in_a_row >= min(MAX_LEFT_OUT_IN_A_ROW, 2 * len(self._store)):
                    raise InputError(f"sft.data: no example can be trained on. The last: {error}") from None
                self._reporter.warn(f"an example is left out: {error}", "left out")
            else:
                left_out_in_a_row = 0
                yield Group("sft", row, [Rollout(turns, reward=0.0)])

    def _tokenize(self, example: SftExample) -> list[Turn]:
        """Returns a turn for each reply that trains. Raises InputError if the example cannot be trained on."""
        try:
            if example.turns:
                turns = [_supervised_turn(turn.prompt_ids, turn.sampled_ids) for turn in example.turns]
            else:
                turns = [self._tokenize_reply(example, index) for index in example.reply_indices]
            length = max(len(turn.prompt_ids) + len(turn.sampled_ids) for turn in turns)
        except (TemplateError, InputError, LookupError, TypeError, AttributeError, ValueError) as error:
            raise InputError(f"{example.where}: its messages do not suit the chat template: {error}.") from None
        if length > self._max_seq_len:
            raise InputError(f"{example.where} has {length:,} tokens. Raise max_seq_len, which is {self._max_seq_len}.")
        return turns

    def _tokenize_reply(self, example: SftExample, index: int) -> Turn:
        prompt_ids, reply_ids = self._chat.tokenize_reply(
            before=example.messages[:index],
            reply=example.messages[index],
            tools=example.tools,
            thinking=self._thinking,
            allow_prefill=index == example.first_trained,
        )
        return _supervised_turn(prompt_ids, reply_ids)


def _supervised_turn(prompt_ids: list[int], reply_ids: list[int]) -> Turn:
    """Nothing has sampled this turn, so its logprobs and its version are placeholders."""
    return Turn(prompt_ids, reply_ids, logprobs=[0.0] * len(reply_ids), finish_reason="stop", version=0)


def _split_by_hash(hashes: Sequence[int], fraction: float) -> tuple[list[int], list[int]]:
    """Returns the training rows and the held-out rows. A row's side depends on its own inputs alone."""
    is_held_out = splits.is_held_out(np.asarray(hashes), fraction)
    training = np.flatnonzero(~is_held_out).tolist()
    held_out = np.flatnonzero(is_held_out).tolist()
    return training, sorted(held_out, key=hashes.__getitem__)


def _split_at_random(size: int, validation_examples: int, seed: int) -> tuple[list[int], list[int]]:
    """Returns the training rows and the held-out rows, as a run in folder format 1 has them."""
    rows = random.Random(seed).sample(range(size), size)
    held_out_count = min(validation_examples, size // 10)
    return rows[held_out_count:], rows[:held_out_count]
