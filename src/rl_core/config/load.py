"""This module merges a config's sources into one validated `Config`, and loads the secrets that it names."""

import copy
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dotenv import dotenv_values
from dotenv.parser import parse_stream
from pydantic import ValidationError

from rl_core import secrets
from rl_core.config.cautions import cautions, missing_plugins
from rl_core.config.explain import explain, source_of
from rl_core.config.foreign import hosted, prime_rl
from rl_core.config.foreign.tables import peek
from rl_core.config.schema import Config
from rl_core.config.sources import ConfigSource, read_sources, read_text, unknown_variables
from rl_core.errors import InputError

LISTS_OF_TABLES = ("env", "eval.env")


@dataclass
class LoadedConfig:
    config: Config
    notices: list[str]  # warnings to show, after which training can go on
    blockers: list[str]  # valid settings that this version cannot train with


def load_config(arguments: Sequence[str], beneath: ConfigSource | None = None) -> LoadedConfig:
    """Returns the config that command-line arguments describe, as in ["@", "a.toml", "--max-steps", "3"].

    `beneath` supplies values that any of the arguments may override.
    """
    sources = read_sources(arguments)
    if beneath:
        sources.insert(0, beneath)
    return merge_sources(sources)


def merge_sources(sources: Sequence[ConfigSource]) -> LoadedConfig:
    """Merges the sources, of which a later one wins, and validates the result."""
    notices = [f"the variable {name} names no setting, and is ignored." for name in unknown_variables()]
    sources, prime_rl_notices = _translate_prime_rl(sources)
    notices += prime_rl_notices
    hosted_files = [source.name for source in sources if source.is_file and hosted.is_hosted(source.table)]
    merged: dict[str, Any] = dict(hosted.BATCH_SETTINGS) if hosted_files else {}
    for source in sources:
        earlier_envs = merged["env"] if isinstance(merged.get("env"), list) else []
        try:
            for notice in hosted.translate(source.table, earlier_envs):
                notices.append(f"{source.name}: {notice}")
            _resolve_env_files(source)
            _read_system_prompts(source)
            merged = _merge(merged, copy.deepcopy(source.table), "")
        except InputError as error:
            raise InputError(f"{source.name}: {error}") from None
    if prime_rl_notices:
        merged = _merge(prime_rl.defaults(merged), merged, "")

    try:
        config = Config.model_validate(merged)
    except ValidationError as error:
        raise InputError(explain(error, sources)) from None
    if hosted_files and config.learning_rate == "auto" and "learning_rate" not in merged:
        config = Config.model_validate(merged | {"learning_rate": hosted.LEARNING_RATE})
        notices.append(
            f"{hosted_files[0]} is a Hosted Training file with no learning_rate, so that is {hosted.LEARNING_RATE:g}. "
            'With learning_rate = "auto", the rate sets itself.'
        )
    notices += _name_sources(cautions(config), sources)
    blockers = _name_sources(missing_plugins(config), sources)
    return LoadedConfig(config, notices, blockers)


def _translate_prime_rl(sources: Sequence[ConfigSource]) -> tuple[list[ConfigSource], list[str]]:
    """Returns the sources with each of prime-rl's files in our spelling, and one notice for each such file."""
    translated = []
    notices = []
    follows_our_file = False  # then a key such as seq_len is a slip, and must not bring prime-rl's defaults
    for source in sources:
        if not (source.is_file and prime_rl.is_prime_rl(source.table)) or follows_our_file:
            follows_our_file |= source.is_file and prime_rl.is_ours(source.table)
            translated.append(source)
            continue
        try:
            table, ignored = prime_rl.translate(source.table)
        except InputError as error:
            raise InputError(f"{source.name}: {error}") from None
        translated.append(replace(source, table=table))
        notices.append(f"{source.name} {prime_rl.notice(table, ignored)}")
    return translated, notices


def _name_sources(message_by_key: dict[str, str], sources: Sequence[ConfigSource]) -> list[str]:
    """Starts each message with the source that set its key."""
    return [f"{source_of([key.split('.')], sources)}: {message}" for key, message in message_by_key.items()]


def _merge(old: Any, new: Any, key: str) -> Any:
    """Tables merge, other values replace, and a table with keys such as "0" edits the entries of a list."""
    if not isinstance(new, dict):
        return new
    is_list = isinstance(old, list) or key in LISTS_OF_TABLES
    if is_list and new and all(name.isdecimal() for name in new):
        return _edit_entries(old, new, key)
    table = dict(old) if isinstance(old, dict) else {}
    for name, value in new.items():
        inner_key = f"{key}.{name}".lstrip(".")
        table[name] = _merge(table.get(name), value, inner_key)
    return table


def _edit_entries(old: Any, edits: dict[str, Any], key: str) -> list[Any]:
    """Merges each edit into the entry with its index. The index just past the end adds an entry."""
    entries = list(old) if isinstance(old, list) else []
    for name in sorted(edits, key=int):
        index = int(name)
        if index > len(entries):
            raise InputError(f"there is no {key}.{index}: the list has {len(entries)} entries, counted from 0.")
        if index == len(entries):
            entries.append(None)
        entries[index] = _merge(entries[index], edits[name], key)
    return entries


def with_secrets(config: Config) -> Config:
    """Looks up the secrets that a stored config names, and hides any that were typed into it."""
    config = config.with_secrets()
    table = config.model_dump()
    unresolved = secrets.REFERENCE.search(str(table))
    if unresolved:
        raise InputError(f"this run needs the variable {unresolved['name']}. Set it in your shell, or in its env_file.")
    secrets.hide_in_config(table)
    return config


def apply_env_files(paths: Sequence[str]) -> None:
    """Sets the files' variables in this process, except those that are set already."""
    variables = read_env_files(paths)
    for name, value in variables.items():
        os.environ.setdefault(name, value)
    secrets.hide(variables)


def read_env_files(paths: Sequence[str]) -> dict[str, str]:
    """Returns the variables that the files set. A later file wins."""
    variables: dict[str, str] = {}
    for path in paths:
        text = read_text(Path(path))
        _check_env_file(path, text)
        for name, value in dotenv_values(stream=io.StringIO(text), interpolate=False).items():
            variables[name] = value or ""
    return variables


def _check_env_file(path: str, text: str) -> None:
    for statement in parse_stream(io.StringIO(text)):
        lacks_value = statement.key and statement.value is None
        if statement.error or lacks_value:
            # python-dotenv counts the blank lines before a statement as part of it.
            original = statement.original.string
            leading_space = original.removesuffix(original.lstrip())
            line_number = statement.original.line + leading_space.count("\n")
            # The message never quotes the line, since it may hold a secret.
            raise InputError(f"{path}, line {line_number}: write it as NAME=value.")


def _read_system_prompts(source: ConfigSource) -> None:
    """Replaces each system_prompt_file by its text, so that the run keeps that, whatever becomes of the file."""
    for key in LISTS_OF_TABLES:
        entries = peek(source.table, key)
        if isinstance(entries, dict):  # a flag numbers them
            entries = list(entries.values())
        for env in entries if isinstance(entries, list) else []:
            if not (isinstance(env, dict) and isinstance(env.get("system_prompt_file"), str)):
                continue
            if "system_prompt" in env:
                raise InputError("set system_prompt or system_prompt_file, but not both.")
            path = _find_file("system_prompt_file", env.pop("system_prompt_file"), source.folder)
            env["system_prompt"] = read_text(Path(path)).strip()


def _resolve_env_files(source: ConfigSource) -> None:
    """Replaces the source's env_file entries by absolute paths."""
    names = source.table.get("env_file")
    if names is None:
        return
    if not isinstance(names, list):
        names = [names]
    source.table["env_file"] = [_find_file("env_file", name, source.folder) for name in names]


def _find_file(key: str, name: Any, config_folder: Path) -> Any:
    if not isinstance(name, str):  # validation will refuse it
        return name
    for folder in (config_folder, Path()):
        path = folder / Path(name).expanduser()
        if path.is_file():
            return str(path.resolve())
    raise InputError(f'{key} "{name}" is neither beside the config file nor in the working directory.')
