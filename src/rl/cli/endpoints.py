"""What each `-m` of `rl eval` means: a name from endpoints.toml, or else the model itself."""

import os
from pathlib import Path

import msgspec

from rl_core.config.sources import read_file
from rl_core.errors import InputError
from rl_core.secrets import hide_value

FILE = Path("endpoints.toml")


class Target(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    url: str = ""
    api_key_var: str = ""


def find_target(name: str, url: str | None, api_key_var: str) -> Target:
    """-b and -k win over the file."""
    entry = read_file(FILE).table.get(name) if FILE.exists() else None
    try:
        target = Target(name) if entry is None else msgspec.convert(entry, Target)
    except msgspec.ValidationError as error:
        raise InputError(f"{FILE}, [{name}]: {error}. Its keys are model, url and api_key_var.") from None
    target.url, target.api_key_var = url or target.url, api_key_var or target.api_key_var
    if target.url and not target.url.startswith(("http://", "https://")):
        raise InputError(f'{target.url}: write a whole URL, such as "http://localhost:8000/v1".')
    if target.api_key_var and not os.environ.get(target.api_key_var):
        source = "-k" if api_key_var else f"api_key_var of [{name}] in {FILE}"
        raise InputError(f"{source} must name a variable that holds the key, and is set in your shell or in env_file.")
    hide_value("api_key", os.environ.get(target.api_key_var, ""))
    return target
