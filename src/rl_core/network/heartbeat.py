"""Lets the machines of a run find and watch each other: each keeps rewriting one small file in the shared folder.

The orchestrator's machine writes the desired state, and every other machine its status.
No clocks are compared: a machine is alive while its file keeps changing.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from rl_core.sizes import Dtype, Sizes

BEAT_SECONDS = 0.5
SILENT_SECONDS = 60  # after which a machine counts as lost


class Heartbeat(msgspec.Struct, kw_only=True):
    format: int = 1
    beat: int = 0  # counts the writes, so that the file always changes


class IoBytes(msgspec.Struct, frozen=True):
    """Counts what some processes have written and read. The watchdog takes a growing count for progress."""

    written: int = 0
    read: int = 0

    def __add__(self, other: "IoBytes") -> "IoBytes":
        return IoBytes(self.written + other.written, self.read + other.read)


class TrainerPlan(msgspec.Struct):
    """Holds what a trainer's machine has planned for itself. All of them follow the first one's."""

    ranks: int
    dtype: Dtype
    sizes: Sizes


class MachineStatus(Heartbeat):
    """Is the heartbeat of a machine that runs the trainer or inference."""

    servers: list[str] = []  # the URLs of its replicas
    attempt: str = ""  # of the launch that `exit_status` and `trouble` are about
    exit_status: int | None = None  # of its trainer, or 1 if the machine itself cannot go on
    trouble: str = ""  # why its trainer has ended, or is about to
    plan: TrainerPlan | None = None
    io_bytes: IoBytes = IoBytes()


Beat = TypeVar("Beat", bound=Heartbeat)


def write_heartbeat(path: Path, heartbeat: Heartbeat) -> None:
    """Writes in place: an NFS client checks a file that it opens, but may remember a folder's entries for a minute."""
    heartbeat.beat += 1
    with suppress(OSError):  # a full or missing disk is for the work itself to report
        path.write_bytes(msgspec.json.encode(heartbeat))


class HeartbeatReader(Generic[Beat]):
    """Reads the heartbeats whose names match a pattern, and remembers when it saw each one change."""

    def __init__(self, folder: Path, pattern: str, kind: type[Beat]) -> None:
        self._folder = folder
        self._pattern = pattern
        self._kind = kind
        self._latest: dict[str, Beat] = {}
        self._changed_at: dict[str, float] = {}
        self._there_at_first: set[str] | None = None  # these may be left from long ago

    def read(self) -> dict[str, Beat]:
        """Returns the latest heartbeat of each machine that has one, dead or alive."""
        paths = {path.stem: path for path in self._folder.glob(f"{self._pattern}.json")}
        if self._there_at_first is None:
            self._there_at_first = set(paths)
        for name, path in paths.items():
            try:
                heartbeat = msgspec.json.decode(path.read_bytes(), type=self._kind)
            except (OSError, msgspec.DecodeError):  # it is being written
                continue
            is_new_file = name not in self._latest and name not in self._there_at_first
            has_changed = name in self._latest and heartbeat != self._latest[name]
            if is_new_file or has_changed:
                self._changed_at[name] = time.monotonic()
            self._latest[name] = heartbeat
        self._latest = {name: heartbeat for name, heartbeat in self._latest.items() if name in paths}
        return dict(self._latest)

    def alive(self, within: float = SILENT_SECONDS) -> dict[str, Beat]:
        """Returns the heartbeats that `read` has seen change within so many seconds."""
        since = time.monotonic() - within
        recent = {name for name, changed_at in self._changed_at.items() if changed_at > since}
        return {name: heartbeat for name, heartbeat in self._latest.items() if name in recent}


@contextmanager
def heartbeat_thread(beat: Callable[[], None]) -> Iterator[None]:
    """Calls `beat` twice a second from a thread while the block runs, and once more as it ends."""
    ended = threading.Event()

    def repeat() -> None:
        beat()
        while not ended.wait(BEAT_SECONDS):
            beat()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        beat()
