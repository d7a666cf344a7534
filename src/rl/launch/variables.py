"""Remembers the environment variables and the working directory with which a run began, for when it goes on.

They are kept in the user's own folder and not in the run's, since that may be passed on. Secrets are never kept.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl_core import files, secrets
from rl_core.errors import InputError
from rl_core.home import home, make_folder
from rl_core.run.folder import RunFolder

# These belong to a login, a terminal or one launch. The config already holds what the RL_* variables set.
PASSING = re.compile(r"(SSH|XDG|DBUS|SLURM|SLURMD|TERCET|RL)_\w+|TMUX\w*|TERM\w*|DISPLAY|TMPDIR|(OLD)?PWD|SHLVL|_")


def remember(folder: RunFolder, variables: Mapping[str, str], cwd: str) -> None:
    from_secret_files = variables.get(secrets.NAMES, "").split()
    kept = {
        name: value
        for name, value in variables.items()
        if not (PASSING.fullmatch(name) or name in from_secret_files or _holds_secret(name, value))
    }
    with suppress(OSError, InputError):  # a run does not need a home that it can write to
        files.write_private(
            make_folder("variables") / _file_name(folder), json.dumps({"format": 1, "cwd": cwd, "variables": kept})
        )


def for_resuming(folder: RunFolder, shell_wins: bool) -> dict[str, str]:
    """Returns this process's variables together with the run's."""
    remembered = _record(folder).get("variables", {})
    return remembered | dict(os.environ) if shell_wins else dict(os.environ) | remembered


def working_directory(folder: RunFolder) -> str:
    """Returns the folder to which the run's relative paths are relative, or ours if that is unknown."""
    began_in = _record(folder).get("cwd", "")
    return files.read_object(folder.job).get("cwd") or (began_in if os.path.isdir(began_in) else os.getcwd())


def _record(folder: RunFolder) -> dict[str, Any]:
    return files.read_object(home() / "variables" / _file_name(folder))


def _holds_secret(name: str, value: str) -> bool:
    return secrets.is_credential(name, value) or secrets.redact(value) != value


def _file_name(folder: RunFolder) -> str:
    return hashlib.sha256(bytes(Path(folder.path).resolve())).hexdigest()[:24] + ".json"
