"""How the machines of a run find and watch each other: each keeps rewriting one small file in the shared folder.

The orchestrator's machine writes the orders, and every other a report. No clocks are compared: a machine is alive
while its beat changes.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

BEAT_SECONDS = 0.5
SILENT_SECONDS = 60  # after which a machine counts as lost


class Heartbeat(msgspec.Struct, kw_only=True):
    format: int = 1
    beat: int = 0


class MachineStatus(Heartbeat):
    servers: list[str] = []  # the URLs of its replicas
    attempt: str = ""  # of the orders that it has carried out
    status: int | None = None  # that its trainer exited with
    trouble: str = ""  # why its trainer ended, or is about to
    plan: dict[str, Any] = {}  # the first trainer machine's, which the others follow
    moved: tuple[int, int] = (0, 0)  # bytes written and read, for the watchdog


Kind = TypeVar("Kind", bound=Heartbeat)


def post(path: Path, note: Heartbeat) -> None:
    """In place: an NFS client checks a file that it opens, but may remember a folder's entries for a minute."""
    note.beat += 1
    with suppress(OSError):  # a full or missing disk is for the work itself to report
        path.write_bytes(msgspec.json.encode(note))


class HeartbeatReader(Generic[Kind]):
    """The notes that match a pattern, as one reader has seen them."""

    def __init__(self, folder: Path, pattern: str, kind: type[Kind]) -> None:
        self._folder, self._pattern, self._kind = folder, pattern, kind
        self._notes: dict[str, Kind] = {}
        self._changed: dict[str, float] = {}
        self._old: set[str] | None = None  # those of the first look, which may be left from long ago

    def read(self) -> dict[str, Kind]:
        """The latest of each machine that has one, dead or alive."""
        paths = {path.stem: path for path in self._folder.glob(f"{self._pattern}.json")}
        self._old = set(paths) if self._old is None else self._old
        for name, path in paths.items():
            with suppress(OSError, msgspec.DecodeError):  # it is being written
                note = msgspec.json.decode(path.read_bytes(), type=self._kind)
                if note != self._notes.get(name, note if name in self._old else None):
                    self._changed[name] = time.monotonic()
                self._notes[name] = note
        self._notes = {name: note for name, note in self._notes.items() if name in paths}
        return dict(self._notes)

    def alive(self, within: float = SILENT_SECONDS) -> dict[str, Kind]:
        """As of the last `read`."""
        since = time.monotonic() - within
        return {name: note for name, note in self._notes.items() if self._changed.get(name, since) > since}


@contextmanager
def beating(beat: Callable[[], None]) -> Iterator[None]:
    """Also once more as the block ends."""
    ended = threading.Event()

    def repeat() -> None:
        beat()
        while not ended.wait(BEAT_SECONDS):
            beat()

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        beat()
