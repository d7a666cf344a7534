"""Reads SFT's examples as chats: from a file, a Hub dataset, or the best rollouts of a run."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from rl_core import files
from rl_core.config.schema import Sft
from rl_core.errors import InputError
from rl_core.messages import ChatMessage, Turn
from rl_core.run_folder import RunFolder
from rl_envs._tables import ANSWER_NAMES, CONTEXT_NAMES, PROMPT_NAMES, column_key, find_cell, read_records

PROMPTS, COMPLETIONS = (*PROMPT_NAMES, "conversations"), ("completion", "response", *ANSWER_NAMES)
ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "developer": "system",
    "observation": "tool",
}
BEST_SHARE = 0.25

Cells = list[tuple[str, Any]]


@dataclass
class Example:
    where: str
    messages: list[ChatMessage]
    first_trained: int = 0  # the assistant's messages before this one belong to the prompt
    tools: list[Any] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)  # if this very model sampled it

    @property
    def replies(self) -> list[int]:
        """The places of the messages that train. In OpenAI's format, a weight of 0 leaves one out."""
        later = list(enumerate(self.messages))[max(self.first_trained, 1) :]
        own = [(at, each) for at, each in later if each["role"] == "assistant" and each.get("weight") != 0]
        return [at for at, each in own if each.get("content") or each.get("tool_calls")]


@dataclass
class Data:
    size: int
    example: Callable[[int], Example]


def read_data(settings: Sft, model: str) -> Data:
    path = Path(settings.data).expanduser()
    try:
        if RunFolder(path).stamp.exists():
            examples = _best_rollouts(RunFolder(path), settings.min_reward, model)
        elif path.suffix.lower() == ".parquet" or not (path.is_file() or _names_a_file(settings.data)):
            return _dataset(settings, path)
        else:
            records = read_records(path, _names(settings.prompt_column, PROMPTS))
            if "sv" in path.suffix.lower():  # a spreadsheet's stray spaces mean nothing
                records = ((line, [(name, text.strip()) for name, text in cells]) for line, cells in records)
            examples = [_example(cells, f"{path}, line {line}", settings) for line, cells in records]
    except (OSError, ValueError) as error:
        raise InputError(f"sft.data: {error}") from None
    if not examples:
        raise InputError(f"sft.data: {path} holds no examples.")
    return Data(len(examples), examples.__getitem__)


def _names_a_file(name: str) -> bool:
    """So that a mistyped path is not sent to the Hub."""
    suffixes = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".xlsx")
    return name.lower().endswith(suffixes) or (name.count("/") != 1 and not Path(name).expanduser().is_dir())


def _dataset(settings: Sft, path: Path) -> Data:
    """Its rows stay on the disk, and are read as they are needed."""
    import datasets

    try:
        if path.suffix.lower() == ".parquet":
            rows = datasets.Dataset.from_parquet(str(path))
        else:
            rows = datasets.load_dataset(str(path), settings.subset, split=settings.split)
    except Exception as error:
        raise ValueError(f'cannot read "{settings.data}" as a folder or a Hub dataset: {error}') from None

    def example(number: int) -> Example:
        try:
            return _example(list(rows[number].items()), f"{settings.data}, row {number}", settings)
        except ValueError as error:
            raise InputError(str(error)) from None

    return Data(len(rows), example)


def _names(chosen: str | None, usual: tuple[str, ...]) -> tuple[str, ...]:
    return (column_key(chosen),) if chosen else usual


def _example(cells: Cells, where: str, settings: Sft) -> Example:
    named = {column_key(name): value for name, value in cells}

    def cell(names: tuple[str, ...], setting: str) -> Any:
        """With its spaces, which matter in code and without a chat template."""
        found = find_cell(cells, names, where, f"sft.{setting}")
        return next(named[name] for name in names if name in named) if found and isinstance(found, str) else found

    is_alpaca = {"instruction", "input"} <= named.keys() and settings.prompt_column in (None, "instruction")
    usual = next(
        ((name,) for name in ("messages", "conversations", *["instruction"] * is_alpaca) if named.get(name)), PROMPTS
    )
    prompts, completions = _names(settings.prompt_column, usual), _names(settings.completion_column, COMPLETIONS)
    if not (prompt := cell(prompts, "prompt_column")):
        raise ValueError(f"{where}: no prompt under {', '.join(prompts)}. sft.prompt_column names another column.")
    messages = _messages(f"{prompt}\n\n{named['input']}" if is_alpaca and named["input"] else prompt, "user", where)
    if (system := named.get("system") or named.get("system_prompt")) and messages[0]["role"] != "system":
        messages = _messages(system, "system", where) + messages
    unseen = [name for name in (*CONTEXT_NAMES, "history") if named.get(name) and not name.startswith("system")]
    if unseen and not settings.prompt_column and not isinstance(prompt, list):
        raise ValueError(f'{where}: the model would not see "{unseen[0]}". Add it, or set sft.prompt_column.')
    first_trained, has_replied = 0, messages[-1]["role"] == "assistant"
    if settings.completion_column or named.get("completion") or not has_replied:
        if (completion := cell(completions, "completion_column")) != "":
            first_trained, messages = len(messages), messages + _messages(completion, "assistant", where)
        elif settings.completion_column:
            first_trained = len(messages)
    if not Example(where, messages, first_trained).replies:
        raise ValueError(
            f"{where}: no reply to train on. It is an assistant's message after the prompt, or is under "
            f"{', '.join(completions)}; sft.completion_column names another column."
        )
    tools = named.get("tools") or []
    try:
        tools = msgspec.convert(json.loads(tools) if isinstance(tools, str) else tools, list[dict[str, Any]])
    except (ValueError, msgspec.ValidationError):
        raise ValueError(f'{where}: "tools" must be a list of tool definitions.') from None
    return Example(where, messages, first_trained, tools)


def _messages(value: Any, role: str, where: str) -> list[ChatMessage]:
    if isinstance(value, str) and re.match(r'\s*\[\s*{\s*"(role|content|from)"', value):  # as a CSV cell holds them
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, str | int | float):
        return [{"role": role, "content": value if isinstance(value, str) else json.dumps(value)}]
    messages = []
    for each in value if isinstance(value, list) else [value]:
        said = each.get("role") or each.get("from") if isinstance(each, dict) else None
        if not (speaker := ROLES.get(str(said).strip().lower())):
            raise ValueError(f'{where}: each message needs a "role" of system, user, assistant or tool.')
        content = each.get("content", each.get("value"))
        if not (isinstance(content, str | list) or each.get("tool_calls")):
            raise ValueError(f'{where}: each message needs a "content" that is text.')
        messages.append({key: each[key] for key in each if key not in ("from", "value")})
        messages[-1] |= {"role": speaker, "content": content}
    return messages


def _best_rollouts(run: RunFolder, min_reward: float | None, model: str) -> list[Example]:
    """An eval's folder has only evals. A training run's are held out, so they are not used."""
    paths = list(files.by_step(run.rollouts).values()) or sorted(run.eval_rollouts.glob("*.jsonl"))

    def rows() -> Iterable[tuple[Path, dict[str, Any]]]:
        return ((path, row) for path in paths for row in files.read_rows(path) if not row["truncated"])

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
            example = Example(str(path), row["prompt"] + row["completion"], len(row["prompt"]), turns=turns)
            distinct[json.dumps(example.messages)] = example
    return list(distinct.values())
