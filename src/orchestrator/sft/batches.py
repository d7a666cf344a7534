"""Turns examples into groups of one rollout, whose "sampled" tokens are the assistant's, in a seeded order."""

import hashlib
import random
from array import array
from collections.abc import Iterable, Iterator
from itertools import count, islice

import msgspec
import numpy as np
from jinja2 import TemplateError

from orchestrator.generation.chat_template import ChatTemplate
from orchestrator.sft.data import SftExample
from orchestrator.sft.store import ExampleStore
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.events import Reporter
from rl_core.messages import Group, Rollout, Turn
from rl_envs._data import splits

MAX_LEFT_OUT = 1000  # in a row
TEMPLATE_TOKENS = 1024  # more than a chat template adds to a chat, beyond what JSON adds to it


class SftBatches:
    def __init__(
        self,
        config: Config,
        examples: Iterable[SftExample],
        chat: ChatTemplate,
        reporter: Reporter,
        seen: int,
        split_rule: str,
    ) -> None:
        """`seen` is how many training examples the run has passed."""
        self._config, self._chat, self._reporter = config, chat, reporter
        self._store, hashes, unusable = ExampleStore(), array("Q"), set[int]()
        first_fault = ""
        for row, example in enumerate(examples):
            self._store.add(example)
            hashes.append(example.hash_of_inputs)
            if fault := self._fault_of(example):
                unusable.add(row)
                first_fault = first_fault or fault
            reporter.progress(f"reading the data: {row + 1:,} rows")
        self.training, self._validation, self.held_out = self._split(hashes, unusable, split_rule)
        if not self.training:
            raise InputError(f"sft.data: no example can be trained on. The first: {first_fault}")
        if unusable:
            share = f"{len(unusable):,} of the {len(self._store):,} examples"
            reporter.write("caveat", f"{share} are left out. The first: {first_fault}")
        self._order, self.seen = islice(self._passes(), seen, None), seen

    def fingerprints(self) -> dict[str, str]:
        def of(rows: Iterable[int]) -> str:
            digest = hashlib.sha256()
            for example in map(self._store.__getitem__, sorted(rows)):
                digest.update(msgspec.json.encode([example.messages, example.tools]))
            return digest.hexdigest()[:16]

        return {"train": of(self.training), "eval": of(self._validation)}

    def validation(self) -> list[Group]:
        return list(self._groups(self._validation))

    def take(self, size: int) -> list[Group]:
        def rows() -> Iterator[int]:
            for row in self._order:
                self.seen += 1
                yield row

        return list(islice(self._groups(rows()), size))

    def _split(self, hashes: "array[int]", unusable: set[int], rule: str) -> tuple[list[int], list[int], int]:
        """Returns the training rows, the validation rows, and how many are held out, which may be more."""
        assert self._config.sft
        size, wanted = len(hashes), self._config.sft.validation_examples
        if rule == splits.DRAWN:
            rows = random.Random(self._config.seed).sample(range(size), size)
            held_out, training = rows[: min(wanted, size // 10)], rows[min(wanted, size // 10) :]
        else:
            is_held = splits.is_held_out(np.asarray(hashes), self._config.sft.held_out_fraction if wanted else 0)
            training = np.flatnonzero(~is_held).tolist()
            held_out = sorted(np.flatnonzero(is_held).tolist(), key=hashes.__getitem__)
        training, held_out = ([row for row in rows if row not in unusable] for rows in (training, held_out))
        if not training:  # a few rows may all fall on one side
            return held_out, [], 0
        return training, held_out[:wanted], len(held_out)

    def _fault_of(self, example: SftExample) -> str:
        """A token is at least a byte, so a short example needs no tokenizing to be known to fit."""
        is_short = len(msgspec.json.encode(example.messages)) + TEMPLATE_TOKENS <= self._config.max_seq_len
        is_usual = not (example.tools or example.turns) and len(example.messages) - example.first_trained <= 2
        try:
            if not (is_short and is_usual):
                self._turns(example)
        except InputError as error:
            return str(error)
        return ""

    def _passes(self) -> Iterator[int]:
        for number in count():
            yield from random.Random(f"{self._config.seed}/{number}").sample(self.training, len(self.training))

    def _groups(self, rows: Iterable[int]) -> Iterator[Group]:
        """An example that the template refuses only now does not end the run."""
        left_out = 0
        for row in rows:
            try:
                turns, left_out = self._turns(self._store[row]), 0
            except InputError as error:
                if (left_out := left_out + 1) >= min(MAX_LEFT_OUT, 2 * len(self._store)):
                    raise InputError(f"sft.data: no example can be trained on. The last: {error}") from None
                self._reporter.warn(f"an example is left out: {error}", "left out")
            else:
                yield Group("sft", row, [Rollout(turns, 0.0)])

    def _turns(self, example: SftExample) -> list[Turn]:
        messages, thinking, limit = example.messages, self._config.sampling.enable_thinking, self._config.max_seq_len
        try:
            pairs = [(turn.prompt_ids, turn.sampled_ids) for turn in example.turns] or [
                self._chat.written_turn(
                    messages[:at], messages[at], example.tools, thinking, at == example.first_trained
                )
                for at in example.replies
            ]
            length = max(len(prompt_ids) + len(ids) for prompt_ids, ids in pairs)
        except (TemplateError, InputError, LookupError, TypeError, AttributeError, ValueError) as error:
            raise InputError(f"{example.where}: its messages do not suit the chat template: {error}.") from None
        if length > limit:
            raise InputError(f"{example.where} has {length:,} tokens. Raise max_seq_len, which is {limit}.")
        return [Turn(prompt_ids, ids, [0.0] * len(ids), "stop", 0) for prompt_ids, ids in pairs]
