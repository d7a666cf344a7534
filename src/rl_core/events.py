"""The services speak to the user through events. They append them to one file, and the launcher shows them.

An event's text is for people alone. Code that reacts to an event reads its other fields.
"""

import os
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from rl_core.secrets import redact

Kind = Literal[
    "stage",  # a line to print
    "status",  # what the service is doing now, or is waiting for
    "warning",
    "caveat",  # a warning that the run's summary repeats
    "suspect",  # the orchestrator has stopped waiting for the replica at `address`
    "server_error",  # the replica at `address` has answered with status 500, and only its log says why
    "crash",  # the service ends with a traceback, so a restart may help
    "failure",  # the service ends with a RunError
    "stopped",  # the service ends with NothingToLearn
    "bad_input",  # the service ends with an InputError
]
FATAL_KINDS = ("crash", "failure", "stopped", "bad_input")
WARNING_KINDS = ("warning", "caveat")

Subject = Literal[
    "",
    "loading environments",  # during this status, the watchdog takes an environment's download for progress
    "baseline",  # the page shows the baseline's verdict by itself, and not among the warnings
]


class Event(msgspec.Struct, omit_defaults=True):
    """One line of `logs/events.jsonl`."""

    time: float
    service: str
    kind: Kind
    text: str
    subject: Subject = ""
    address: str = ""  # of the replica that the event is about
    follow_up: str = ""  # of the error that a fatal event reports
    step: int | None = None  # that the event is about. It is shown after that step's line, and before later ones


class Reporter:
    """Writes the events of one service, without secrets."""

    def __init__(self, path: Path, service: str) -> None:
        self._path = path
        self._service = service
        self._pending_status: str | None = None
        self._warnings_by_topic: Counter[str] = Counter()

    def silenced(self) -> "Reporter":
        """Returns a reporter that writes nothing, for the ranks that would only repeat rank 0."""
        return Reporter(Path(os.devnull), self._service)

    def write(
        self,
        kind: Kind,
        text: str,
        subject: Subject = "",
        address: str = "",
        follow_up: str = "",
        step: int | None = None,
    ) -> None:
        text = redact(text).encode(errors="replace").decode()
        event = Event(time.time(), self._service, kind, text, subject, address, follow_up, step)
        # It is one write, so the lines of several services never mix. A full disk is for the work itself to report.
        with suppress(OSError), self._path.open("ab", buffering=0) as file:
            file.write(msgspec.json.encode(event) + b"\n")

    def stage(self, text: str, step: int | None = None) -> None:
        self.write("stage", text, step=step)

    def status(self, text: str, subject: Subject = "") -> None:
        self._pending_status = None
        self.write("status", text, subject)

    def progress(self, text: str) -> None:
        """Reports a status that changes often. Only the latest of each second is written."""
        timer_is_running = bool(self._pending_status)
        self._pending_status = text
        if not timer_is_running:
            timer = threading.Timer(1, self._write_pending_status)
            timer.daemon = True
            timer.start()

    def _write_pending_status(self) -> None:
        text = self._pending_status
        if text:
            self.status(text)

    def warn(self, text: str, topic: str | None = None) -> None:
        """Writes the 1st, the 10th, the 100th... warning on a topic. Without a topic, the text itself is one."""
        topic = topic or text
        self._warnings_by_topic[topic] += 1
        times = self._warnings_by_topic[topic]
        if times == 1:
            self.write("warning", text)
        elif _is_power_of_ten(times):
            self.write("warning", f"{text} ({times} times so far)")


def decode_events(lines: list[bytes]) -> list[Event]:
    """Skips a line that is torn, as by a full disk."""
    events = []
    for line in lines:
        with suppress(msgspec.DecodeError, UnicodeError):
            events.append(msgspec.json.decode(line, type=Event))
    return events


def _is_power_of_ten(number: int) -> bool:
    while number % 10 == 0:
        number //= 10
    return number == 1
