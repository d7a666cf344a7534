"""This module reads `@` files, RL_* variables and flags. Each becomes a table with a name for error messages."""

import json
import os
import re
import shlex
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import tomli_w
import webencodings
from pydantic_settings import EnvSettingsSource

from rl_core.config.keys import takes_text
from rl_core.config.schema import Config
from rl_core.errors import InputError

MAX_FILE_CHARACTERS = 1_000_000
MAX_BYTES_PER_CHARACTER = 4
KEYS_THAT_HOLD_FLAGS = (["inference", "args"], ["slurm", "args"])  # their values may themselves start with --
TABLES_THAT_ARE_SWITCHES = (["wandb"], ["slurm"])  # --wandb alone adds an empty [wandb]


@dataclass
class ConfigSource:
    """A source is one file, one variable or one flag, with the settings that it gives."""

    name: str  # as an error message calls it
    table: dict[str, Any]
    folder: Path = Path()  # where its env_file entries are looked for first
    is_file: bool = False


def read_sources(arguments: Sequence[str]) -> list[ConfigSource]:
    """Returns the sources from the weakest to the strongest: files, then variables, then flags."""
    files = []
    flags = []
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if argument.startswith("@"):
            files.append(_take_file(argument, remaining))
        elif argument.startswith("--") and argument != "--":
            flags.append(_take_flag(argument, remaining))
        else:
            hint = f"Write: rl @ {argument}" if argument.endswith(".toml") else "See rl --help."
            raise InputError(f'unexpected argument "{argument}". {hint}')
    variables = _variable_sources(EnvSettingsSource(Config)(), [])
    return [*files, *variables, *flags]


def unknown_variables() -> list[str]:
    """Returns the RL_* variables that name no setting. They may be another program's, so they are no error."""
    unknown = []
    for name in os.environ:
        top_level_key, _, _ = name.removeprefix("RL_").lower().partition("__")
        if name.startswith("RL_") and top_level_key not in Config.model_fields:
            unknown.append(name)
    return unknown


def read_file(path: Path) -> ConfigSource:
    """Reads a config file, which is TOML unless its name ends in .json."""
    text = read_text(path)
    parse = _parse_json_file if path.suffix.lower() == ".json" else _parse_toml_file
    return ConfigSource(str(path), parse(path, text), path.parent, is_file=True)


def read_text(path: Path) -> str:
    """Reads a small text file as UTF-8, or as UTF-16 if a byte order mark says so, which PowerShell's > writes."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES_PER_CHARACTER * (MAX_FILE_CHARACTERS + 1))
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if len(text) > MAX_FILE_CHARACTERS:
        raise InputError(f"{path}: longer than the limit of {MAX_FILE_CHARACTERS:,} characters. Is it the right file?")
    return text


def _parse_json_file(path: Path, text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path}: not a JSON object: {error}") from None


def _parse_toml_file(path: Path, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        message = f"{path}: not valid TOML: {error}"
        line_numbers = re.findall(r"at line (\d+)", str(error))  # before Python 3.14, tomllib gives it only as text
        if line_numbers:
            line = text.split("\n")[int(line_numbers[-1]) - 1]
            message += f": {line[:200]!a}"  # in ASCII, so that curly quotes and no-break spaces show
        raise InputError(message) from None


def _take_file(argument: str, remaining: list[str]) -> ConfigSource:
    """Reads `@FILE`, or `@ FILE`, whose name it removes from the remaining arguments."""
    name = argument.removeprefix("@")
    if not name:
        if not remaining:
            raise InputError("@ must be followed by a config file, as in: rl @ configs/quickstart.toml")
        name = remaining.pop(0)
    return read_file(Path(name).expanduser())


def _take_flag(argument: str, remaining: list[str]) -> ConfigSource:
    """Reads `--key`, `--key=VALUE`, or `--key VALUE`, whose value it removes from the remaining arguments."""
    flag, equals_sign, text = argument.partition("=")
    key = flag.removeprefix("--").replace("-", "_").split(".")
    holds_flags = key in KEYS_THAT_HOLD_FLAGS

    if not equals_sign and remaining:
        next_is_value = holds_flags or not remaining[0].startswith(("--", "@"))
        if next_is_value:
            text = remaining.pop(0)
    if holds_flags and text.startswith("-"):
        text = json.dumps(_split_like_a_shell(flag, text))

    if not text:
        if equals_sign or takes_text(key):
            raise InputError(f"{flag} needs a value.")
        text = "{}" if key in TABLES_THAT_ARE_SWITCHES else "true"
    return _source_of_one_key(flag, key, text)


def _split_like_a_shell(flag: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"{flag}: {error}.") from None


def _variable_sources(value: Any, key: list[str]) -> Iterator[ConfigSource]:
    """Splits the nested table that pydantic-settings reads from the environment into one source a variable."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _variable_sources(inner, [*key, name])
    else:
        variable = "RL_" + "__".join(key).upper()
        text = value if isinstance(value, str) else json.dumps(value)
        yield _source_of_one_key(variable, key, text)


def _source_of_one_key(name: str, key: list[str], text: str) -> ConfigSource:
    value: Any = text if takes_text(key) else _parse_value(text)
    for part in reversed(key):
        value = {part: value}
    return ConfigSource(name, value)


def _parse_value(text: str) -> Any:
    """Reads a value that was typed in a shell as JSON, or else as TOML, or else as the text itself."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    with suppress(ValueError, TypeError):
        value = json.loads(text)
        tomli_w.dumps({"value": value})  # the run folder must be able to store it, and TOML has no null
        return value
    with suppress(ValueError):
        value = tomllib.loads(f"value = {text}")["value"]
        if isinstance(value, int | float | list | dict):  # not a date, which is likelier a folder's name
            return value
    return text
