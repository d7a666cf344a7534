"""Reads SFT's examples as chats: from a table, or from the best rollouts of a run."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from rl_core import files
from rl_core.config.sft import Sft
from rl_core.errors import InputError
from rl_core.messages import ChatMessage, Turn
from rl_core.run import history
from rl_core.run.folder import RunFolder
from rl_envs._data.cells import messages_of, text_of
from rl_envs._data.layouts import COMPLETIONS, Columns, Reader, Row
from rl_envs._data.splits import row_hash
from rl_envs._data.tables import Table
from rl_envs._notes import Listener

BEST_SHARE = 0.25


class SftExample(msgspec.Struct):
    where: str
    messages: list[ChatMessage]
    hash_of_inputs: int  # which decides its side of the split
    first_trained: int = 0  # the assistant's messages before this one belong to the prompt
    tools: list[Any] = []
    turns: list[Turn] = []  # if this very model sampled it

    @property
    def replies(self) -> list[int]:
        """The places of the messages that train. In OpenAI's format, a weight of 0 leaves one out."""
        later = list(enumerate(self.messages))[max(self.first_trained, 1) :]
        own = [(at, each) for at, each in later if each["role"] == "assistant" and each.get("weight") != 0]
        return [at for at, each in own if each.get("content") or each.get("tool_calls")]


def read_data(settings: Sft, model: str, listener: Listener, any_split: bool = False) -> Iterator[SftExample]:
    """With `any_split`, an eval's held-out rollouts are taken too, as a run in folder format 1 began by doing."""
    try:
        if (run := RunFolder(Path(settings.data).expanduser())).is_run:
            yield from _best_rollouts(run, settings.min_reward, model, any_split)
            return
        if RunFolder(run.path / "1").is_run:
            raise ValueError(f"{run.path} holds the evals of several models. Name one, such as {run.path / '1'}")
        table = Table(settings.data, settings.encoding, settings.subset, settings.split)
        columns = Columns(settings.prompt_column, settings.completion_column, settings.prompt_template, for_sft=True)
        reader = Reader(table, columns)
        for row in reader.rows():
            try:
                yield _example(row, is_named=bool(settings.completion_column))
            except ValueError as error:
                raise ValueError(f"{row.where}: {error}.") from None
        reader.tell_left_out(listener)
    except (OSError, ValueError) as error:
        raise InputError(f"sft.data: {error}") from None


def _example(row: Row, is_named: bool) -> SftExample:
    messages, first_trained, completion = row.messages, 0, row.answer
    if isinstance(completion, list) and completion and not isinstance(completion[0], dict):
        completion = completion[0]  # of several right answers
    if text_of(completion).strip():
        first_trained, messages = len(messages), messages + messages_of(completion, "assistant")
    elif is_named:
        first_trained = len(messages)
    try:
        tools = json.loads(row.tools) if isinstance(row.tools, str) and row.tools else row.tools or []
        tools = msgspec.convert(tools, list[dict[str, Any]])
    except (ValueError, msgspec.ValidationError):
        raise ValueError('"tools" must be a list of tool definitions') from None
    example = SftExample(row.where, messages, row_hash(row.inputs), first_trained, tools)
    if not example.replies:
        names = ", ".join(name for group in COMPLETIONS for name in group)
        raise ValueError(
            f"no reply to train on. It is an assistant's message after the prompt, or is under {names}; "
            f"sft.completion_column names another column. {row.listing}"
        )
    return example


def _rollout_files(run: RunFolder, any_split: bool) -> list[Path]:
    """Those of training examples. A model that had learned the held-out ones would get a false score."""
    if trained := list(files.by_step(run.rollouts).values()):
        return trained
    evals = sorted(history.all_evals(run), key=lambda record: record.file)
    usable = [record for record in evals if any_split or record.split == "train" or record.held_out is False]
    if evals and not usable:
        raise ValueError(
            f"the rollouts of {run.path} are on held-out examples, which must not be trained on. "
            "Make rollouts of the training examples with: rl eval ENV -m MODEL --split train"
        )
    return [run.path / record.file for record in usable]


def _best_rollouts(run: RunFolder, min_reward: float | None, model: str, any_split: bool) -> list[SftExample]:
    paths = _rollout_files(run, any_split)

    def rows() -> Iterator[tuple[Path, dict[str, Any]]]:
        every = ((path, row) for path in paths for row in files.read_rows(path))
        return ((path, row) for path, row in every if not (row["truncated"] or row.get("error")))

    if not (rewards := sorted((row["reward"] for _, row in rows()), reverse=True)):
        raise ValueError(f"{run.path} has no rollout that ended by itself.")
    if min_reward is None:
        if rewards[0] == rewards[-1]:
            raise ValueError(f"every rollout of {run.path} has reward {rewards[0]:g}. To take all, set sft.min_reward.")
        min_reward = max(rewards[int(len(rewards) * BEST_SHARE)], min(each for each in rewards if each > rewards[-1]))
    if rewards[0] < min_reward:
        raise ValueError(f"the best reward in {run.path} is {rewards[0]:g}, below sft.min_reward = {min_reward:g}.")
    same_model, distinct = run.read_config().model == model, {}
    for path, row in rows():
        if row["reward"] >= min_reward:
            turns = [turn for turn in msgspec.convert(row["turns"], list[Turn]) if same_model and turn.sampled_ids]
            prompt, messages = row["prompt"], row["prompt"] + row["completion"]
            # Of the whole prompt, so that it is not the hash by which the environment found these to be for training.
            side = row_hash([json.dumps(prompt), str(row.get("answer"))])
            distinct[json.dumps(messages)] = SftExample(
                str(path), messages, side, len(prompt), row.get("tools", []), turns
            )
    return list(distinct.values())
