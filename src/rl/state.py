"""What a launcher last said of its run. One that was killed says nothing, so `jobs/status.py` also asks the locks."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import msgspec

from rl_core import files
from rl_core.errors import Interrupted, Stopped
from rl_core.run_folder import RunFolder
from rl_core.secrets import redact

State = Literal["queued", "running", "completed", "failed", "stopped"]


class Word(msgspec.Struct):
    state: State
    text: str = ""  # what a queued run waits for, or why a run ended
    pid: int = 0
    host: str = ""
    time: float = 0.0
    format: int = 1


def say(folder: RunFolder, state: State, text: str = "") -> None:
    word = Word(state, redact(text).encode(errors="replace").decode(), os.getpid(), socket.gethostname(), time.time())
    with suppress(OSError):  # a full disk
        files.replace_file(folder.state, msgspec.json.encode(word))


def last_word(folder: RunFolder) -> Word | None:
    return msgspec.convert(next(files.read_rows(folder.state), None), Word | None)


@contextmanager
def reported(folder: RunFolder) -> Iterator[None]:
    with reported_failure(folder):
        yield
    say(folder, "completed")


@contextmanager
def reported_failure(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except (Interrupted, Stopped, KeyboardInterrupt) as error:
        say(folder, "stopped", str(error))
        raise
    except Exception as error:
        say(folder, "failed", str(error) or repr(error))
        raise
