"""This module reads SFT's examples as chats: from a table, or from the best rollouts of a run."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from rl_core import files
from rl_core.config.sft import Sft
from rl_core.errors import InputError
from rl_core.images.store import image_urls, with_image_urls
from rl_core.messages import ChatMessage, Turn
from rl_core.run import history
from rl_core.run.folder import RunFolder
from rl_envs._data.cells import messages_of, text_of
from rl_envs._data.columns import COMPLETIONS, Columns
from rl_envs._data.layouts import Reader, Row
from rl_envs._data.splits import row_hash
from rl_envs._data.tables import Table
from rl_envs._notes import Listener

BEST_SHARE = 0.25  # of a run's rollouts, which is taken unless sft.min_reward is set


class SftExample(msgspec.Struct):
    """One chat to train on."""

    where: str  # its place in the data, for error messages
    messages: list[ChatMessage]
    hash_of_inputs: int  # which decides its side of the split
    first_trained: int = 0  # the assistant's messages before this one belong to the prompt
    tools: list[Any] = []
    turns: list[Turn] = []  # if this very model sampled it

    @property
    def reply_indices(self) -> list[int]:
        """Returns the positions of the messages that train. The very first has no prompt, so it never does."""
        start = max(self.first_trained, 1)
        return [index for index in range(start, len(self.messages)) if _is_trained(self.messages[index])]


def _is_trained(message: ChatMessage) -> bool:
    if message["role"] != "assistant" or message.get("weight") == 0:  # in OpenAI's format, weight 0 leaves it out
        return False
    return bool(message.get("content") or message.get("tool_calls"))


def read_data(settings: Sft, model: str, listener: Listener, any_split: bool = False) -> Iterator[SftExample]:
    """Yields the examples of `sft.data`.

    With `any_split`, an eval's held-out rollouts are taken too, as a run in folder format 1 began by doing.
    """
    try:
        run = RunFolder(Path(settings.data).expanduser())
        if run.is_run:
            yield from _read_best_rollouts(run, settings.min_reward, model, any_split)
        elif RunFolder(run.path / "1").is_run:
            raise ValueError(f"{run.path} holds the evals of several models. Name one, such as {run.path / '1'}")
        else:
            yield from _read_table(settings, listener)
    except (OSError, ValueError) as error:
        raise InputError(f"sft.data: {error}") from None


def _read_table(settings: Sft, listener: Listener) -> Iterator[SftExample]:
    table = Table(settings.data, settings.encoding, settings.subset, settings.split)
    columns = Columns(
        settings.prompt_column,
        settings.completion_column,
        settings.prompt_template,
        for_sft=True,
        image=settings.image_column,
    )
    reader = Reader(table, columns)
    for row in reader.rows():
        try:
            yield _example_from_row(row, names_completion_column=bool(settings.completion_column))
        except ValueError as error:
            raise ValueError(f"{row.where}: {error}.") from None
    reader.report_unused_columns(listener)


def _example_from_row(row: Row, names_completion_column: bool) -> SftExample:
    completion = row.answer
    if isinstance(completion, list) and completion and not isinstance(completion[0], dict):
        completion = completion[0]  # of several right answers

    messages = row.messages
    if text_of(completion).strip():
        first_trained = len(messages)
        messages = messages + messages_of(completion, "assistant")
    elif names_completion_column:
        first_trained = len(messages)  # that column is empty, so the row is refused below
    else:
        first_trained = 0

    example = SftExample(row.where, messages, row_hash(row.inputs), first_trained, _parse_tools(row.tools))
    if not example.reply_indices:
        names = ", ".join(name for synonyms in COMPLETIONS for name in synonyms)
        raise ValueError(
            f"no reply to train on. It is an assistant's message after the prompt, or is under {names}; "
            f"sft.completion_column names another column. {row.listing}"
        )
    return example


def _parse_tools(cell: Any) -> list[dict[str, Any]]:
    if not cell:
        return []
    try:
        tools = json.loads(cell) if isinstance(cell, str) else cell
        return msgspec.convert(tools, list[dict[str, Any]])
    except (ValueError, msgspec.ValidationError):
        raise ValueError('"tools" must be a list of tool definitions') from None


def _read_best_rollouts(run: RunFolder, min_reward: float | None, model: str, any_split: bool) -> list[SftExample]:
    """Returns the distinct rollouts that ended by themselves, and whose reward is at least `min_reward`."""
    paths = _rollout_files(run, any_split)
    rewards = [rollout["reward"] for _, rollout in _complete_rollouts(paths)]
    if not rewards:
        raise ValueError(f"{run.path} has no rollout that ended by itself.")
    if min_reward is None:
        min_reward = _default_min_reward(rewards, run)
    if max(rewards) < min_reward:
        raise ValueError(f"the best reward in {run.path} is {max(rewards):g}, below sft.min_reward = {min_reward:g}.")

    is_same_model = run.read_config().model == model
    distinct = {}
    for path, rollout in _complete_rollouts(paths):
        if rollout["reward"] >= min_reward:
            example = _example_from_rollout(rollout, path, run, keep_token_ids=is_same_model)
            distinct[json.dumps(example.messages)] = example
    return list(distinct.values())


def _rollout_files(run: RunFolder, any_split: bool) -> list[Path]:
    """Returns the files with rollouts of training examples. Learning the held-out ones would give a false score."""
    step_files = list(files.by_step(run.rollouts).values())
    if step_files:
        return step_files
    evals = sorted(history.all_evals(run), key=lambda record: record.file)
    usable = [record for record in evals if any_split or record.split == "train" or record.held_out is False]
    if evals and not usable:
        raise ValueError(
            f"the rollouts of {run.path} are on held-out examples, which must not be trained on. "
            "Make rollouts of the training examples with: rl eval ENV -m MODEL --split train"
        )
    return [run.path / record.file for record in usable]


def _complete_rollouts(paths: list[Path]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yields each rollout that was neither truncated nor failed, with its file."""
    for path in paths:
        for rollout in files.read_rows(path):
            if not rollout["truncated"] and not rollout.get("error"):
                yield path, rollout


def _default_min_reward(rewards: list[float], run: RunFolder) -> float:
    """Returns the threshold that keeps the best share of the rollouts, but none with the lowest reward."""
    ranked = sorted(rewards, reverse=True)
    lowest = ranked[-1]
    above_lowest = [reward for reward in ranked if reward > lowest]
    if not above_lowest:
        raise ValueError(f"every rollout of {run.path} has reward {lowest:g}. To take all, set sft.min_reward.")
    quantile = ranked[int(len(ranked) * BEST_SHARE)]
    return max(quantile, min(above_lowest))


def _example_from_rollout(rollout: dict[str, Any], path: Path, run: RunFolder, keep_token_ids: bool) -> SftExample:
    prompt = rollout["prompt"]
    turns = msgspec.convert(rollout["turns"], list[Turn])
    messages = prompt + rollout["completion"]
    if image_urls(messages):  # they lie in that run's folder, and this run may make other tokens of them
        messages = with_image_urls(messages, lambda url: str(run.path / url))
        keep_token_ids = False
    return SftExample(
        where=str(path),
        messages=messages,
        # It covers the entire prompt, so that it is not the hash by which the environment chose these for training.
        hash_of_inputs=row_hash([json.dumps(prompt), str(rollout.get("answer"))]),
        first_trained=len(prompt),
        tools=rollout.get("tools", []),
        turns=[turn for turn in turns if turn.sampled_ids] if keep_token_ids else [],
    )
