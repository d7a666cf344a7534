"""Works out what each `-m` of `rl eval` means: a name from endpoints.toml, or else the model itself."""

import os
from pathlib import Path

import msgspec

from rl_core.config.sources import read_file
from rl_core.errors import InputError
from rl_core.secrets import hide_value

ENDPOINTS_FILE = Path("endpoints.toml")


class EvalTarget(msgspec.Struct, forbid_unknown_fields=True):
    """A table of endpoints.toml. Without a `url`, the model is served on this machine."""

    model: str
    url: str = ""
    api_key_var: str = ""


def find_target(name: str, url: str | None, api_key_var: str) -> EvalTarget:
    """Returns what the name stands for. `url` and `api_key_var`, which are -b and -k, win over the file."""
    target = _read_entry(name) or EvalTarget(name)
    target.url = url or target.url
    target.api_key_var = api_key_var or target.api_key_var
    if target.url and not target.url.startswith(("http://", "https://")):
        raise InputError(f'{target.url}: write a whole URL, such as "http://localhost:8000/v1".')

    api_key = os.environ.get(target.api_key_var, "")
    if target.api_key_var and not api_key:
        source = "-k" if api_key_var else f"api_key_var of [{name}] in {ENDPOINTS_FILE}"
        raise InputError(f"{source} must name a variable that holds the key, and is set in your shell or in env_file.")
    hide_value("api_key", api_key)
    return target


def _read_entry(name: str) -> EvalTarget | None:
    entries = read_file(ENDPOINTS_FILE).table if ENDPOINTS_FILE.exists() else {}
    if name not in entries:
        return None
    try:
        return msgspec.convert(entries[name], EvalTarget)
    except msgspec.ValidationError as error:
        raise InputError(f"{ENDPOINTS_FILE}, [{name}]: {error}. Its keys are model, url and api_key_var.") from None
