"""Remembers the environment variables with which a run began, so that it has them again when it goes on as a job.

They are kept in the user's own folder and not in the run's, since that may be passed on. Secrets are never kept.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rl_core import files, secrets
from rl_core.errors import InputError
from rl_core.home import home, make_folder
from rl_core.run.folder import RunFolder

# These belong to a login, a terminal or one launch. The config already holds what the RL_* variables set.
PASSING = re.compile(r"(SSH|XDG|DBUS|SLURM|SLURMD|TERCET|RL)_\w+|TMUX\w*|TERM\w*|DISPLAY|TMPDIR|(OLD)?PWD|SHLVL|_")


def remember(folder: RunFolder, variables: Mapping[str, str]) -> None:
    from_secret_files = variables.get(secrets.NAMES, "").split()
    kept = {
        name: value
        for name, value in variables.items()
        if not (PASSING.fullmatch(name) or name in from_secret_files or _holds_secret(name, value))
    }
    with suppress(OSError, InputError):  # a run does not need a home that it can write to
        files.write_private(make_folder("variables") / _file_name(folder), json.dumps({"format": 1, "variables": kept}))


def for_resuming(folder: RunFolder, shell_wins: bool) -> dict[str, str]:
    """Returns this process's variables together with the run's."""
    remembered = files.read_object(home() / "variables" / _file_name(folder)).get("variables", {})
    return remembered | dict(os.environ) if shell_wins else dict(os.environ) | remembered


def _holds_secret(name: str, value: str) -> bool:
    return secrets.is_credential(name, value) or secrets.redact(value) != value


def _file_name(folder: RunFolder) -> str:
    return hashlib.sha256(bytes(Path(folder.path).resolve())).hexdigest()[:24] + ".json"
