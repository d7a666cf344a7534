"""Keeps the values of `env_file` out of all that a run stores or shows. Each becomes its name: [OPENAI_API_KEY]."""

import json
import os
import re
import subprocess
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeVar

NAMES = "TERCET_SECRETS"  # the variable that tells every service which others came from env_file
# A short value, such as "1" or "offline", is a setting unless its name says otherwise.
MIN_LENGTH, MIN_NAMED_LENGTH = 8, 4
SECRET_NAME = re.compile("KEY|TOKEN(?!S|IZER)|SECRET|PASS|AUTH|CREDENTIAL", re.IGNORECASE)

Value = TypeVar("Value")


def redact(value: Value) -> Value:
    """Text, or lists and tables with text in them."""
    secrets = _secrets(os.environ.get(NAMES, ""))

    def clean(each: Any) -> Any:
        if isinstance(each, str):
            for secret, name in secrets:
                each = each.replace(secret, f"[{name}]")
        elif isinstance(each, dict):
            return {key: clean(inner) for key, inner in each.items()}
        elif isinstance(each, list):
            return [clean(inner) for inner in each]
        return each

    return clean(value) if secrets else value


def hide(names: Iterable[str]) -> None:
    """From now on, in this process and those that it starts."""
    if known := " ".join([*os.environ.get(NAMES, "").split(), *names]):
        os.environ[NAMES] = known


def start_logged(command: Sequence[str], log: Path, **options: Any) -> subprocess.Popen[bytes]:
    """Starts a process whose output goes to the end of `log`."""
    options |= {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
    if not _secrets(os.environ.get(NAMES, "")):
        with log.open("ab") as output:
            return subprocess.Popen(command, stdout=output, **options)
    log.touch()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, **options)
    threading.Thread(target=_copy, args=(process.stdout, log), daemon=True).start()
    return process


def _copy(pipe: IO[bytes], log: Path) -> None:
    with pipe, log.open("ab", buffering=0) as output:
        for line in pipe:
            with suppress(OSError):  # on a full disk the pipe must still be emptied
                output.write(redact(line.decode(errors="replace")).encode())


@cache
def _secrets(names: str) -> list[tuple[str, str]]:
    """Longest first, since one may contain another. Logs are cleaned by the line, so values are too."""
    found = [
        (form, name)
        for name in names.split()
        for line in map(str.strip, os.environ.get(name, "").splitlines())
        if len(line) >= (MIN_NAMED_LENGTH if SECRET_NAME.search(name) else MIN_LENGTH)
        for form in {line, repr(line)[1:-1], json.dumps(line)[1:-1]}
    ]
    return sorted(found, key=lambda pair: -len(pair[0]))
