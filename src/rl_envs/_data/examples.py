"""Turns a table's rows into an environment's examples, and holds them compactly, in Arrow."""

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


@dataclass
class Example:
    row: Row
    prompt: list[Message]
    answers: list[str]  # each is right


def read_examples(reader: Reader, check: Callable[[list[str]], None]) -> Iterator[Example]:
    """`check` raises ValueError for answers that cannot be scored."""
    for row in reader.rows():
        try:
            prompt, answers = accepted_answers(row, is_named=bool(reader.columns.answer))
            try:
                check(answers)
            except ValueError as error:
                raise ValueError(f"{error}. {row.listing}" if row.answer is None else str(error)) from None
            example = Example(row, list(map(_text_message, prompt)), answers)
        except ValueError as error:
            raise ValueError(f"{row.where}: {error}.") from None
        yield example


def _text_message(message: Message) -> Message:
    content = message["content"]
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text")) for part in content)
    if message["role"] == "tool" or not isinstance(content, str):
        raise ValueError("each message of a prompt must be text, of the system, the user or the assistant")
    return {"role": message["role"], "content": content}


def load_splits(
    reader: Reader, eval_reader: Reader | None, fraction: float, system_prompt: str, check: Callable[[list[str]], None]
) -> tuple[Any, Any]:
    """Returns the training examples and the held-out ones, which may be None."""
    train, held_out = _Side(system_prompt), _Side(system_prompt)
    if eval_reader:
        _split_by_file(reader, eval_reader, check, train, held_out)
    elif splits.RULE.get() == splits.DRAWN:
        keys = [_drawn_key(each.row, system_prompt) for each in read_examples(reader, check)]
        for example, is_held in zip(read_examples(reader, check), splits.draw(keys, fraction), strict=True):
            (held_out if is_held else train).add(example)
    else:
        for example in read_examples(reader, check):
            is_held = splits.is_held_out(splits.row_hash(example.row.inputs), fraction)
            (held_out if is_held else train).add(example)
    for each in filter(None, (reader, eval_reader)):
        each.tell_left_out(LISTENER.get())
    if not train.size:  # a file of a few rows may fall wholly on one side
        return held_out.dataset(), None
    return train.dataset(), held_out.dataset() if held_out.size else None


def _split_by_file(
    reader: Reader, eval_reader: Reader, check: Callable[[list[str]], None], train: "_Side", held_out: "_Side"
) -> None:
    """A training row that the eval file has too is not trained on, unless that would leave nothing to train on."""
    hashes, shared = set(), 0
    for example in read_examples(eval_reader, check):
        hashes.add(splits.row_hash(example.row.inputs))
        held_out.add(example)
    may_drop = splits.RULE.get() == splits.BY_ROW
    for example in read_examples(reader, check):
        if may_drop and splits.row_hash(example.row.inputs) in hashes:
            shared += 1
        else:
            train.add(example)
    if not train.size:
        for example in read_examples(reader, check):
            train.add(example)
    elif shared:
        LISTENER.get().say(f"{shared:,} rows of {reader.table.name} are eval examples too, so they are not trained on.")


def _drawn_key(row: Row, system_prompt: str) -> str:
    """The prompt by which run folder format 1 sorted the rows. It had only the main column."""
    main = row.main_cell
    messages = main if isinstance(main, list) else [{"role": "user", "content": str(main).strip()}]
    return json.dumps(
        _with_system([{key: each.get(key) for key in ("role", "content")} for each in messages], system_prompt)
    )


def _with_system(messages: list[Message], system_prompt: str) -> list[Message]:
    if not system_prompt:
        return messages
    if messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{messages[0]['content']}\n{system_prompt}"}, *messages[1:]]
    return [{"role": "system", "content": system_prompt}, *messages]


def _add_system(system_prompt: str, batch: dict[str, Any]) -> dict[str, Any]:
    if "prompt" not in batch:
        return batch
    return batch | {"prompt": [_with_system(messages, system_prompt) for messages in batch["prompt"]]}


class _Side:
    """The examples of one split. The system prompt is added as each is read, so that it is stored once."""

    def __init__(self, system_prompt: str) -> None:
        self.size, self._system_prompt = 0, system_prompt
        self._chunks: list[Any] = []
        self._pending: list[dict[str, Any]] = []

    def add(self, example: Example) -> None:
        answer, *others = example.answers or [""]
        self._pending.append({"prompt": example.prompt, "answer": answer, "info": {"other_answers": others}})
        self.size += 1
        if len(self._pending) == CHUNK_ROWS:
            self._pack()

    def dataset(self) -> Any:
        self._pack()
        table = pyarrow.concat_tables(self._chunks).append_column("example_id", pyarrow.array(np.arange(self.size)))
        dataset = Dataset(table, fingerprint=uuid.uuid4().hex)  # to compute one, it would copy the table
        dataset.set_transform(partial(_add_system, self._system_prompt))
        return dataset

    def _pack(self) -> None:
        self._chunks.append(pyarrow.Table.from_pylist(self._pending, SCHEMA))
        self._pending = []
