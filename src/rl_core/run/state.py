"""The launcher records in `state.json` whether a run is queued, running or over, and why it ended.

A launcher that was killed records nothing, so whoever needs the true state also looks at the run's locks.
"""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import msgspec

from rl_core import files
from rl_core.errors import ExplainedError, Interrupted, NothingToLearn
from rl_core.run.folder import RunFolder
from rl_core.secrets import redact

State = Literal["queued", "running", "completed", "failed", "stopped"]


class RunState(msgspec.Struct):
    """The contents of `state.json`."""

    state: State
    text: str = ""  # what a queued run waits for, or why a run ended
    pid: int = 0
    host: str = ""
    time: float = 0.0
    format: int = 1
    follow_up: str = ""  # of the error that ended the run

    @property
    def full_text(self) -> str:
        return f"{self.text}\n{self.follow_up}".strip()


def write(folder: RunFolder, state: State, text: str = "", follow_up: str = "") -> None:
    stored = RunState(
        state=state,
        text=_storable(text),
        pid=os.getpid(),
        host=socket.gethostname(),
        time=time.time(),
        follow_up=_storable(follow_up),
    )
    with suppress(OSError):  # the disk may be full
        files.replace_file(folder.state, msgspec.json.encode(stored))


def read(folder: RunFolder) -> RunState | None:
    stored = files.read_object(folder.state)
    try:
        return msgspec.convert(stored, RunState)
    except msgspec.ValidationError:  # it is missing or damaged
        return None


@contextmanager
def recording_outcome(folder: RunFolder) -> Iterator[None]:
    """Writes the state in which the block ends: completed, stopped or failed."""
    with recording_failure(folder):
        yield
    write(folder, "completed")


@contextmanager
def recording_failure(folder: RunFolder) -> Iterator[None]:
    """Writes the state only if the block raises."""
    try:
        yield
    except KeyboardInterrupt:
        write(folder, "stopped")
        raise
    except ExplainedError as error:
        state: State = "stopped" if isinstance(error, Interrupted | NothingToLearn) else "failed"
        write(folder, state, error.message, error.follow_up)
        raise
    except Exception as error:
        write(folder, "failed", str(error) or repr(error))
        raise


def _storable(text: str) -> str:
    """Removes secrets, and the lone surrogates that UTF-8 cannot encode."""
    return redact(text).encode(errors="replace").decode()
