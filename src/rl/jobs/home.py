"""Keeps what belongs to the user and not to one run: the list of jobs, secrets, and the page's token and uploads."""

import json
import os
from pathlib import Path
from typing import Any

from filelock import FileLock

from rl_core import files
from rl_core.errors import InputError
from rl_core.home import home, make_folder
from rl_core.run.folder import RunFolder
from rl_core.secrets import NAMES, hide, is_variable_name

DEFAULT_PORT = 8790
MAX_SECRET_CHARACTERS = 2**16


def register(job_id: str, folder: RunFolder) -> None:
    entry = {"format": 1, "path": str(folder.path)}
    files.replace_file(make_folder("jobs") / f"{job_id}.json", json.dumps(entry).encode())


def registered() -> dict[str, RunFolder]:
    """Returns the jobs' folders by id. It leaves out a job whose folder was deleted, or now holds another job."""
    folders = {}
    for path in home().glob("jobs/[!.]*.json"):
        entry = _read_record(path)
        if not entry:
            continue
        folder = RunFolder(entry["path"])
        if _read_record(folder.job).get("id") == path.stem:
            folders[path.stem] = folder
    return folders


def read_secrets() -> dict[str, str]:
    return _read_record(home() / "secrets.json").get("variables", {})


def set_secret(name: str, value: str | None) -> None:
    """Stores a variable for every job that starts from now on. A value of None removes it."""
    if value is not None:
        value = value.strip()
        if not is_variable_name(name):
            raise InputError("a variable's name has only letters, digits and _, as in HF_TOKEN. The key is its value.")
        if not 0 < len(value) <= MAX_SECRET_CHARACTERS or "\0" in value:
            raise InputError(f"the value must be text of 1 to {MAX_SECRET_CHARACTERS:,} characters.")
    with FileLock(make_folder() / ".secrets.lock"):
        variables = read_secrets()
        if value is None:
            variables.pop(name, None)
        else:
            variables[name] = value
        files.write_private(home() / "secrets.json", json.dumps({"format": 1, "variables": variables}))


def apply_secrets() -> None:
    """Sets the stored secrets as variables of this process, and hides their values from its output."""
    variables = read_secrets()
    os.environ.update(variables)
    hide(variables)


def variables_with_secrets() -> dict[str, str]:
    """Returns the variables for a child process: ours, the stored secrets, and the list of those that it must hide."""
    secrets = read_secrets()
    names_to_hide = [*os.environ.get(NAMES, "").split(), *secrets]
    return os.environ | secrets | {NAMES: " ".join(names_to_hide)}


def record_page_port(port: int) -> None:
    files.replace_file(make_folder() / "ui.json", json.dumps({"format": 1, "port": port}).encode())


def page_url() -> str:
    """Returns the address at which `rl ui` was last started. It holds no token, so it may be printed."""
    port = _read_record(home() / "ui.json").get("port", DEFAULT_PORT)
    return f"http://127.0.0.1:{port}/"


def _read_record(path: Path) -> dict[str, Any]:
    """Returns the JSON object on a file's one line, or an empty one if the file is absent."""
    return next(files.read_rows(path), {})
