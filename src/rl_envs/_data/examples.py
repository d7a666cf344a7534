"""This module turns a table's rows into an environment's training and eval examples, stored compactly in Arrow."""

import json
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow
from datasets import Dataset

from rl_envs._data import splits
from rl_envs._data.answers import accepted_answers
from rl_envs._data.cells import Message
from rl_envs._data.layouts import Reader, Row
from rl_envs._notes import LISTENER

MESSAGE = pyarrow.struct([("role", pyarrow.string()), ("content", pyarrow.string())])
INFO = pyarrow.struct([("other_answers", pyarrow.list_(pyarrow.string()))])
SCHEMA = pyarrow.schema([("prompt", pyarrow.list_(MESSAGE)), ("answer", pyarrow.string()), ("info", INFO)])
CHUNK_ROWS = 2000

AnswerCheck = Callable[[list[str]], None]  # it raises ValueError for a row's answers if they cannot be scored


@dataclass
class Example:
    row: Row
    prompt: list[Message]
    answers: list[str]  # each is right


class _SplitBuilder:
    """This collects the examples of one split, and makes a Hugging Face dataset of them."""

    def __init__(self, system_prompt: str) -> None:
        self.size = 0
        self._system_prompt = system_prompt
        self._chunks: list[Any] = []  # Arrow tables
        self._pending: list[dict[str, Any]] = []

    def add(self, example: Example) -> None:
        answer, *other_answers = example.answers or [""]
        self._pending.append({"prompt": example.prompt, "answer": answer, "info": {"other_answers": other_answers}})
        self.size += 1
        if len(self._pending) == CHUNK_ROWS:
            self._pack_pending()

    def dataset(self) -> Any:
        self._pack_pending()
        example_ids = pyarrow.array(np.arange(self.size))
        table = pyarrow.concat_tables(self._chunks).append_column("example_id", example_ids)
        dataset = Dataset(table, fingerprint=uuid.uuid4().hex)  # to compute a fingerprint, it would copy the table
        # The system prompt is added as each example is read, so that it is stored only once.
        dataset.set_transform(partial(_add_system_prompt, self._system_prompt))
        return dataset

    def _pack_pending(self) -> None:
        self._chunks.append(pyarrow.Table.from_pylist(self._pending, SCHEMA))
        self._pending = []


def read_examples(reader: Reader, check: AnswerCheck) -> Iterator[Example]:
    """Yields an example for each row. Raises ValueError or OSError, with the place of the fault."""
    for row in reader.rows():
        try:
            example = _read_example(row, bool(reader.columns.answer), check)
        except ValueError as error:
            raise ValueError(f"{row.where}: {error}.") from None
        yield example


def load_splits(
    reader: Reader, eval_reader: Reader | None, fraction: float, system_prompt: str, check: AnswerCheck
) -> tuple[Any, Any]:
    """Returns the training examples and the held-out ones, which may be None.

    The held-out examples are those of `eval_reader`, or without one a `fraction` of the table's rows.
    """
    train = _SplitBuilder(system_prompt)
    held_out = _SplitBuilder(system_prompt)
    if eval_reader:
        _split_by_file(reader, eval_reader, check, train, held_out)
    else:
        for example, is_held_out in _split_one_table(reader, fraction, system_prompt, check):
            if is_held_out:
                held_out.add(example)
            else:
                train.add(example)

    reader.report_unused_columns(LISTENER.get())
    if eval_reader:
        eval_reader.report_unused_columns(LISTENER.get())

    if not train.size:  # a file of a few rows may fall wholly on one side
        return held_out.dataset(), None
    if not held_out.size:
        return train.dataset(), None
    return train.dataset(), held_out.dataset()


def _read_example(row: Row, answer_is_named: bool, check: AnswerCheck) -> Example:
    prompt, answers = accepted_answers(row, answer_is_named)
    try:
        check(answers)
    except ValueError as error:
        if row.answer is None:  # the table has no answer column, so show which columns it has
            raise ValueError(f"{error}. {row.listing}") from None
        raise
    return Example(row, [_text_message(message) for message in prompt], answers)


def _text_message(message: Message) -> Message:
    """Returns the message with only a role and a text. Content that is a list of text parts is joined."""
    content = message["content"]
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text")) for part in content)
    if message["role"] == "tool" or not isinstance(content, str):
        raise ValueError("each message of a prompt must be text, of the system, the user or the assistant")
    return {"role": message["role"], "content": content}


def _split_one_table(
    reader: Reader, fraction: float, system_prompt: str, check: AnswerCheck
) -> Iterator[tuple[Example, bool]]:
    """Yields each example, and whether the run's split rule holds it out."""
    if splits.RULE.get() == splits.DRAWN:
        keys = [_drawn_key(example.row, system_prompt) for example in read_examples(reader, check)]
        yield from zip(read_examples(reader, check), splits.draw(keys, fraction), strict=True)
    else:
        for example in read_examples(reader, check):
            yield example, splits.is_held_out(splits.row_hash(example.row.inputs), fraction)


def _split_by_file(
    reader: Reader, eval_reader: Reader, check: AnswerCheck, train: _SplitBuilder, held_out: _SplitBuilder
) -> None:
    """Fills both splits. A row that is in both files is not trained on, unless that would leave nothing to train on."""
    eval_hashes = set()
    for example in read_examples(eval_reader, check):
        eval_hashes.add(splits.row_hash(example.row.inputs))
        held_out.add(example)

    may_drop = splits.RULE.get() == splits.BY_ROW
    dropped = 0
    for example in read_examples(reader, check):
        if may_drop and splits.row_hash(example.row.inputs) in eval_hashes:
            dropped += 1
        else:
            train.add(example)

    if not train.size:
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
    return json.dumps(_with_system_prompt(messages, system_prompt))


def _with_system_prompt(messages: list[Message], system_prompt: str) -> list[Message]:
    """Puts the system prompt first, or appends it to the system message that the row has."""
    if not system_prompt:
        return messages
    first, *rest = messages
    if first["role"] == "system":
        return [{"role": "system", "content": f"{first['content']}\n{system_prompt}"}, *rest]
    return [{"role": "system", "content": system_prompt}, *messages]


def _add_system_prompt(system_prompt: str, batch: dict[str, Any]) -> dict[str, Any]:
    if "prompt" not in batch:
        return batch
    prompts = [_with_system_prompt(messages, system_prompt) for messages in batch["prompt"]]
    return batch | {"prompt": prompts}
