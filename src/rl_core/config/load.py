"""Merges the sources into one validated config."""

import copy
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dotenv import dotenv_values
from dotenv.parser import parse_stream
from pydantic import ValidationError

from rl_core import secrets
from rl_core.config import hosted
from rl_core.config.explain import explain, source_of
from rl_core.config.schema import Config
from rl_core.config.sources import ConfigSource, read_sources, read_text, unknown_variables
from rl_core.config.support import cautions, unavailable
from rl_core.errors import InputError


@dataclass
class LoadedConfig:
    config: Config
    notices: list[str]  # to show; training can go on
    blockers: list[str]  # valid settings that this version cannot train with


def load_config(arguments: Sequence[str], beneath: ConfigSource | None = None) -> LoadedConfig:
    """The config that command-line arguments describe, as in ["@", "a.toml", "--max-steps", "3"]."""
    sources = read_sources(arguments)
    return merge_sources([beneath, *sources] if beneath else sources)


def merge_sources(sources: Sequence[ConfigSource]) -> LoadedConfig:
    notices = [f"the variable {name} names no setting, and is ignored." for name in unknown_variables()]
    merged: dict[str, Any] = {}
    for source in sources:
        try:
            envs = merged["env"] if isinstance(merged.get("env"), list) else []
            notices += [f"{source.name}: {notice}" for notice in hosted.translate(source.table, envs)]
            _locate_env_files(source)
            merged = _merge(merged, copy.deepcopy(source.table), "")
        except InputError as error:
            raise InputError(f"{source.name}: {error}") from None
    try:
        config = Config.model_validate(merged)
    except ValidationError as error:
        raise InputError(explain(error, sources)) from None

    def located(found: dict[str, str]) -> list[str]:
        return [f"{source_of([key.split('.')], sources)}: {text}" for key, text in found.items()]

    return LoadedConfig(config, notices + located(cautions(config)), located(unavailable(config)))


def apply_env_files(paths: Sequence[str]) -> None:
    variables = read_env_files(paths)
    for name, value in variables.items():
        os.environ.setdefault(name, value)
    secrets.hide(variables)


def with_secrets(config: Config) -> Config:
    """Looks up the secrets that a stored config names, and hides any that were typed into it."""
    config = config.with_secrets()
    table = config.model_dump()
    if missing := secrets.REFERENCE.search(str(table)):
        raise InputError(f"this run needs the variable {missing[1]}. Set it in your shell, or in its env_file.")
    secrets.hide_in_config(table)
    return config


def read_env_files(paths: Sequence[str]) -> dict[str, str]:
    """The variables that the files set. A later file wins."""
    variables: dict[str, str] = {}
    for path in paths:
        text = read_text(Path(path))
        for line in parse_stream(io.StringIO(text)):
            if line.error or (line.key and line.value is None):  # never quote the line: it may hold a secret
                blank = line.original.string.removesuffix(line.original.string.lstrip()).count("\n")
                raise InputError(f"{path}, line {line.original.line + blank}: write it as NAME=value.")
        values = dotenv_values(stream=io.StringIO(text), interpolate=False)
        variables |= {name: value or "" for name, value in values.items()}
    return variables


def _locate_env_files(source: ConfigSource) -> None:
    def locate(name: Any) -> Any:
        if not isinstance(name, str):
            return name
        for folder in (source.folder, Path()):
            if (path := folder / Path(name).expanduser()).is_file():
                return str(path.resolve())
        raise InputError(f'env_file "{name}" is neither beside the config file nor in the working directory.')

    if (names := source.table.get("env_file")) is not None:
        source.table["env_file"] = [locate(name) for name in (names if isinstance(names, list) else [names])]


def _merge(old: Any, new: Any, key: str) -> Any:
    """Tables merge, other values replace, and a table with keys such as "0" edits the entries of a list."""
    if not isinstance(new, dict):
        return new
    if new and all(name.isdecimal() for name in new) and (isinstance(old, list) or key in ("env", "eval.env")):
        entries = list(old) if isinstance(old, list) else []
        for index, value in sorted((int(name), value) for name, value in new.items()):
            if index > len(entries):
                raise InputError(f"there is no {key}.{index}: the list has {len(entries)} entries, counted from 0.")
            entries[index : index + 1] = [_merge(entries[index] if index < len(entries) else None, value, key)]
        return entries
    table = dict(old) if isinstance(old, dict) else {}
    for name, value in new.items():
        table[name] = _merge(table.get(name), value, f"{key}.{name}".lstrip("."))
    return table
