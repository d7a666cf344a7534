"""Reads `@` files, RL_* variables and flags into tables, from the weakest source to the strongest."""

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


@dataclass
class ConfigSource:
    name: str  # as an error message calls it
    table: dict[str, Any]
    folder: Path = Path()  # where its env_file entries are looked for first


def read_sources(arguments: Sequence[str]) -> list[ConfigSource]:
    files, flags = [], []
    rest = list(arguments)
    while rest:
        word = rest.pop(0)
        if word.startswith("@"):
            if word == "@" and not rest:
                raise InputError("@ must be followed by a config file, as in: rl @ configs/quickstart.toml")
            files.append(read_file(Path(word[1:] or rest.pop(0)).expanduser()))
        elif word.startswith("--") and word != "--":
            flag, equals, text = word.partition("=")
            key = flag[2:].replace("-", "_").split(".")
            holds_flags = key in (["inference", "args"], ["slurm", "args"])
            if not equals:
                has_value = rest and (holds_flags or not rest[0].startswith(("--", "@")))
                text = rest.pop(0) if has_value else ""
            if holds_flags and text.startswith("-"):
                text = json.dumps(_words(flag, text))
            if not text and (equals or takes_text(key)):
                raise InputError(f"{flag} needs a value.")
            flags.append(_override(flag, key, text or ("{}" if key in (["wandb"], ["slurm"]) else "true")))
        else:
            cure = f"Write: rl @ {word}" if word.endswith(".toml") else "See rl --help."
            raise InputError(f'unexpected argument "{word}". {cure}')
    return [*files, *_variables(EnvSettingsSource(Config)(), []), *flags]


def _words(flag: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"{flag}: {error}.") from None


def unknown_variables() -> list[str]:
    """RL_* variables that name no setting. They may be another program's, so they are no error."""
    names = (name for name in os.environ if name.startswith("RL_"))
    return [name for name in names if name[3:].lower().split("__")[0] not in Config.model_fields]


def read_text(path: Path) -> str:
    """It is UTF-8, unless a byte order mark says UTF-16, which is what PowerShell's > writes."""
    try:
        with path.open("rb") as file:
            data = file.read(4 * MAX_FILE_CHARACTERS + 4)
        text = webencodings.decode(data, "utf-8", errors="strict")[0].replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_FILE_CHARACTERS:
        raise InputError(f"{path}: longer than the limit of {MAX_FILE_CHARACTERS:,} characters. Is it the right file?")
    return text


def read_file(path: Path) -> ConfigSource:
    text = read_text(path)
    if path.suffix.lower() == ".json":
        try:
            return ConfigSource(str(path), msgspec.json.decode(text, type=dict[str, Any]), path.parent)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{path}: not a JSON object: {error}") from None
    try:
        return ConfigSource(str(path), tomllib.loads(text), path.parent)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # In ASCII, so that curly quotes and no-break spaces show.
        lines = [ascii(text.split("\n")[int(number) - 1][:200]) for number in re.findall(r"at line (\d+)", str(error))]
        raise InputError(": ".join([f"{path}: not valid TOML", str(error), *lines[-1:]])) from None


def _variables(value: Any, key: list[str]) -> Iterator[ConfigSource]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _variables(inner, [*key, name])
    else:
        text = value if isinstance(value, str) else json.dumps(value)
        yield _override("RL_" + "__".join(key).upper(), key, text)


def _override(name: str, key: list[str], text: str) -> ConfigSource:
    value: Any = text if takes_text(key) else _parse(text)
    for part in reversed(key):
        value = {part: value}
    return ConfigSource(name, value)


def _parse(text: str) -> Any:
    """A value as typed in a shell: JSON or TOML where it is one, else the text itself."""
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
