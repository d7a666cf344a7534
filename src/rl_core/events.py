"""What services tell the user. They append to one file in the run folder, and the launcher shows it."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from rl_core.secrets import redact

# stage: a line to print. status: what the service is doing or waiting for now.
# caveat: a warning that the summary repeats.
# suspect: the address of a replica that seems stuck.
# The rest are a service's last words. crash: a traceback, so a restart may help. The others are explained, and final.
Kind = Literal["stage", "status", "warning", "caveat", "suspect", "crash", "failure", "stopped", "bad_input"]
LAST_WORDS = ("crash", "failure", "stopped", "bad_input")
LOADING = "loading the environments"  # a status under which the watchdog lets them download


class Event(msgspec.Struct):
    time: float
    service: str
    kind: Kind
    text: str


class Reporter:
    def __init__(self, path: Path, service: str) -> None:
        self._path, self._service = path, service
        self._pending: str | None = None
        self._warned: dict[str, int] = {}

    def silenced(self) -> "Reporter":
        """For the ranks that would only repeat rank 0."""
        return Reporter(Path(os.devnull), self._service)

    def write(self, kind: Kind, text: str) -> None:
        text = redact(text).encode(errors="replace").decode()
        # One write, so lines of several services never mix. A full disk is for the work itself to report.
        with suppress(OSError), self._path.open("ab", buffering=0) as file:
            file.write(msgspec.json.encode(Event(time.time(), self._service, kind, text)) + b"\n")

    def stage(self, text: str) -> None:
        self.write("stage", text)

    def status(self, text: str) -> None:
        self._pending = None
        self.write("status", text)

    def progress(self, text: str) -> None:
        """A status that changes often. Only the latest of each second is written."""
        waiting, self._pending = self._pending, text
        if not waiting:
            timer = threading.Timer(1, self._write_pending)
            timer.daemon = True
            timer.start()

    def _write_pending(self) -> None:
        if text := self._pending:
            self.status(text)

    def warn(self, text: str, topic: str | None = None) -> None:
        """Warnings on one topic are shown the 1st, 10th, 100th... time."""
        times = self._warned[topic or text] = self._warned.get(topic or text, 0) + 1
        if str(times).rstrip("0") == "1":
            self.write("warning", text if times == 1 else f"{text} ({times} times so far)")


class Tail:
    """Reads the whole lines that a file gains from now on."""

    def __init__(self, path: Path, from_start: bool = False) -> None:
        self._path = path
        self._offset = path.stat().st_size if path.exists() and not from_start else 0

    def lines(self) -> list[bytes]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole) + len(newline)
        return whole.splitlines()
