"""What is kept for the user, outside any run: where the jobs are, their secrets, and the page's token and uploads."""

import json
import os
from pathlib import Path

from filelock import FileLock
from platformdirs import user_data_path

from rl_core import files
from rl_core.errors import InputError
from rl_core.run.folder import RunFolder
from rl_core.secrets import NAMES, hide, is_variable_name

DEFAULT_PORT = 8790
MAX_SECRET = 2**16


def home() -> Path:
    return Path(os.environ.get("TERCET_HOME") or user_data_path("tercet")).expanduser().absolute()


def made(inner: str = "") -> Path:
    """Only its owner can enter it."""
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    (home() / inner).mkdir(exist_ok=True)
    return home() / inner


def register(job: str, folder: RunFolder) -> None:
    files.replace_file(made("jobs") / f"{job}.json", json.dumps({"format": 1, "path": str(folder.path)}).encode())


def registered() -> dict[str, RunFolder]:
    """By id. A job whose folder was deleted, or now holds another job, is gone."""
    entries = {path.stem: next(files.read_rows(path), None) for path in home().glob("jobs/[!.]*.json")}
    folders = {job: RunFolder(entry["path"]) for job, entry in entries.items() if entry}
    return {job: each for job, each in folders.items() if next(files.read_rows(each.job), {}).get("id") == job}


def read_secrets() -> dict[str, str]:
    return next(files.read_rows(home() / "secrets.json"), {}).get("variables", {})


def set_secret(name: str, value: str | None) -> None:
    """None removes it."""
    if value is not None and not is_variable_name(name):
        raise InputError("a variable's name has only letters, digits and _, as in HF_TOKEN. The key is its value.")
    if value is not None and not (0 < len(value := value.strip()) <= MAX_SECRET and "\0" not in value):
        raise InputError(f"the value must be text of 1 to {MAX_SECRET:,} characters.")
    with FileLock(made() / ".secrets.lock"):
        kept = {key: each for key, each in (read_secrets() | {name: value}).items() if each is not None}
        write_private(home() / "secrets.json", json.dumps({"format": 1, "variables": kept}))


def write_private(path: Path, text: str) -> None:
    files.partial(path).touch(0o600)
    files.replace_file(path, text.encode())


def apply_secrets() -> None:
    os.environ |= (variables := read_secrets())
    hide(variables)


def with_secrets() -> dict[str, str]:
    """The variables for a child process."""
    variables = read_secrets()
    return os.environ | variables | {NAMES: " ".join([*os.environ.get(NAMES, "").split(), *variables])}


def page_url() -> str:
    """Of `rl ui` as it was last started. It holds no token, so it may be printed."""
    return f"http://127.0.0.1:{next(files.read_rows(home() / 'ui.json'), {}).get('port', DEFAULT_PORT)}/"
