"""This module turns a table's rows into an environment's training and eval examples, stored compactly in Arrow."""

import json
import re
import uuid
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow
from datasets import Dataset

from rl_envs._data import images, splits
from rl_envs._data.answers import accepted_answers
from rl_envs._data.cells import Message, is_chat
from rl_envs._data.columns import Columns
from rl_envs._data.layouts import Reader, Row
from rl_envs._notes import LISTENER

MESSAGE = pyarrow.struct([("role", pyarrow.string()), ("content", pyarrow.string())])
INFO = pyarrow.struct([("other_answers", pyarrow.list_(pyarrow.string()))])
SCHEMA = pyarrow.schema([("prompt", pyarrow.list_(MESSAGE)), ("answer", pyarrow.string()), ("info", INFO)])
ROW = "row"  # the column that holds, as JSON, an example's prompt and other cells as the user gave them
CHUNK_ROWS = 2000
# A stored message is one text, in which an image is its hash between two of Unicode's marks for an object.
IMAGE_IN_TEXT = re.compile("\ufffc([0-9a-f]{64})\ufffc")

AnswerCheck = Callable[[list[str]], None]  # it raises ValueError for a row's answers if they cannot be scored


@dataclass
class Example:
    row: Row
    prompt: list[Message]
    answers: list[str]  # each is right
    split_hash: int  # which decides whether it is held out


class StoredExample(NamedTuple):
    prompt: list[Message]  # the row's own messages, without the preamble
    answers: list[str]
    split_hash: int


class Preamble(NamedTuple):
    """The preamble is what comes before the row's own messages, in every prompt."""

    system_prompt: str
    few_shot_turns: Sequence[Message] = ()
    image_urls: Mapping[str, str] = {}  # by hash, for the examples' own messages too

    def before(self, messages: list[Message]) -> list[Message]:
        """Returns the whole prompt. If the row has a system message, the system prompt is appended to that."""
        system_texts = [self.system_prompt] if self.system_prompt else []
        if messages[0]["role"] == "system":
            system_texts.insert(0, messages[0]["content"])
            messages = messages[1:]
        system = [{"role": "system", "content": "\n".join(system_texts)}] if system_texts else []
        prompt = [*system, *map(dict, self.few_shot_turns), *messages]
        return [self._with_images(message) for message in prompt] if self.image_urls else prompt

    def _with_images(self, message: Message) -> Message:
        pieces = IMAGE_IN_TEXT.split(message["content"])  # texts and hashes in turn
        if len(pieces) == 1:
            return message
        parts: list[dict[str, Any]] = []
        for number, piece in enumerate(pieces):
            if number % 2 and piece in self.image_urls:
                parts.append({"type": "image_url", "image_url": {"url": self.image_urls[piece]}})
            elif piece:
                parts.append({"type": "text", "text": piece})
        return message | {"content": parts}


class Split:
    """A split collects the training examples or the held-out ones, and makes a Hugging Face dataset of them."""

    def __init__(self, keeps_rows: bool = False) -> None:
        """With `keeps_rows`, each example also has all of its row's cells, for the user's own reward functions."""
        self._schema = SCHEMA.append(pyarrow.field(ROW, pyarrow.string())) if keeps_rows else SCHEMA
        self._chunks: list[Any] = []  # Arrow tables
        self._pending: list[dict[str, Any]] = []
        self._hashes = array("Q")
        self.image_urls: dict[str, str] = {}  # by hash

    def __len__(self) -> int:
        return len(self._hashes)

    def __getitem__(self, row: int) -> StoredExample:
        return _stored_example(self._table().slice(row, 1).to_pylist()[0], self._hashes[row])

    def __iter__(self) -> Iterator[StoredExample]:
        rows = (row for batch in self._table().to_batches() for row in batch.to_pylist())
        return map(_stored_example, rows, self._hashes)

    def add(self, example: Example) -> None:
        answer, *other_answers = example.answers or [""]
        self._pending.append({"prompt": example.prompt, "answer": answer, "info": {"other_answers": other_answers}})
        if ROW in self._schema.names:
            self._pending[-1][ROW] = _row_as_json(example)
        self._hashes.append(example.split_hash)
        self.image_urls |= {images.hash_of(url): url for url in images.urls_in(example.row.messages)}
        if len(self._pending) == CHUNK_ROWS:
            self._pack_pending()

    def dataset(self, preamble: Preamble, without_rows: Sequence[int] = ()) -> Any:
        table = self._table()
        if without_rows:
            table = table.filter(np.isin(np.arange(len(table)), without_rows, invert=True))
        table = table.append_column("example_id", pyarrow.array(np.arange(len(table))))
        dataset = Dataset(table, fingerprint=uuid.uuid4().hex)  # to compute a fingerprint, it would copy the table
        # The preamble is added as each example is read, so that it is stored only once.
        dataset.set_transform(partial(_add_preamble, preamble))
        return dataset

    def _table(self) -> Any:
        if self._pending or not self._chunks:
            self._pack_pending()
        return pyarrow.concat_tables(self._chunks)

    def _pack_pending(self) -> None:
        self._chunks.append(pyarrow.Table.from_pylist(self._pending, self._schema))
        self._pending = []


def read_examples(reader: Reader, check: AnswerCheck) -> Iterator[Example]:
    """Yields an example for each row. Raises ValueError or OSError, with the place of the fault."""
    for row in reader.rows():
        try:
            example = _read_example(row, reader.columns, check)
        except ValueError as error:
            raise ValueError(f"{row.where}: {error}.") from None
        yield example


def load_splits(
    reader: Reader, eval_reader: Reader | None, fraction: float, system_prompt: str, check: AnswerCheck
) -> tuple[Split, Split]:
    """Returns the training examples and the held-out ones, of which there may be none.

    The held-out examples are those of `eval_reader`, or without one a `fraction` of the table's rows.
    Only the split rule DRAWN reads `system_prompt`.
    """
    train = Split(reader.columns.for_functions)
    held_out = Split(reader.columns.for_functions)
    if eval_reader:
        _split_by_file(reader, eval_reader, check, train, held_out)
    else:
        for example, is_held_out in _split_one_table(reader, fraction, system_prompt, check):
            if is_held_out:
                held_out.add(example)
            else:
                train.add(example)

    if not train:  # a file of a few rows may fall wholly on one side
        return held_out, Split()
    return train, held_out


def _read_example(row: Row, columns: Columns, check: AnswerCheck) -> Example:
    prompt, answers = accepted_answers(row, columns)
    try:
        check(answers)
    except ValueError as error:
        if row.answer is None:  # the table has no answer column, so show which columns it has
            raise ValueError(f"{error}. {row.listing}") from None
        raise
    return Example(row, [_text_message(message) for message in prompt], answers, splits.row_hash(row.inputs))


def _row_as_json(example: Example) -> str:
    """Returns the row in TRL's layout, where a prompt is a list of messages or a plain text, as the table has it."""
    prompt = example.prompt if is_chat(example.row.main_cell) else example.prompt[-1]["content"]
    return json.dumps({**example.row.cells, "prompt": prompt}, default=str)


def _text_message(message: Message) -> Message:
    """Returns the message with only a role and a text. Content that is a list of texts and images is joined."""
    content = message["content"]
    kinds = ("text", "image_url")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") in kinds for part in content):
        content = "".join(map(_part_as_text, content))
    if message["role"] == "tool" or not isinstance(content, str):
        raise ValueError("each message of a prompt must be text or images, of the system, the user or the assistant")
    return {"role": message["role"], "content": content}


def _part_as_text(part: dict[str, Any]) -> str:
    if part["type"] == "text":
        return str(part.get("text"))
    return f"\ufffc{images.hash_of(part['image_url']['url'])}\ufffc"


def _split_one_table(
    reader: Reader, fraction: float, system_prompt: str, check: AnswerCheck
) -> Iterator[tuple[Example, bool]]:
    """Yields each example, and whether the run's split rule holds it out."""
    if splits.RULE.get() == splits.DRAWN:
        keys = [_drawn_key(example.row, system_prompt) for example in read_examples(reader, check)]
        yield from zip(read_examples(reader, check), splits.draw(keys, fraction), strict=True)
    else:
        for example in read_examples(reader, check):
            yield example, splits.is_held_out(example.split_hash, fraction)


def _split_by_file(reader: Reader, eval_reader: Reader, check: AnswerCheck, train: Split, held_out: Split) -> None:
    """Fills both splits. A row that is in both files is not trained on, unless that would leave nothing to train on."""
    eval_hashes = set()
    for example in read_examples(eval_reader, check):
        eval_hashes.add(example.split_hash)
        held_out.add(example)

    may_drop = splits.RULE.get() == splits.BY_ROW
    dropped = 0
    for example in read_examples(reader, check):
        if may_drop and example.split_hash in eval_hashes:
            dropped += 1
        else:
            train.add(example)

    if not train:
        for example in read_examples(reader, check):
            train.add(example)
    elif dropped:
        message = f"{dropped:,} rows of {reader.table.name} are eval examples too, so they are not trained on."
        LISTENER.get().say(message)


def _drawn_key(row: Row, system_prompt: str) -> str:
    """Returns the prompt by which run folder format 1 sorted the rows. It had only the main column."""
    if isinstance(row.main_cell, list):
        messages = [{"role": message.get("role"), "content": message.get("content")} for message in row.main_cell]
    else:
        messages = [{"role": "user", "content": str(row.main_cell).strip()}]
    return json.dumps(Preamble(system_prompt).before(messages))


def _stored_example(stored: dict[str, Any], split_hash: int) -> StoredExample:
    answers = [answer for answer in (stored["answer"], *stored["info"]["other_answers"]) if answer]
    return StoredExample(stored["prompt"], answers, split_hash)


def _add_preamble(preamble: Preamble, batch: dict[str, Any]) -> dict[str, Any]:
    if "prompt" not in batch:
        return batch
    return batch | {"prompt": [preamble.before(messages) for messages in batch["prompt"]]}
