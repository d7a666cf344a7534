"""Tells a stalled run from a slow one.

Progress is a report from a service, a token from the inference server, or a file that is being read or written,
as in a download or a save. Using the processor is not, since a deadlock may spin. Nor are the files of an
environment that has loaded, since it may keep a log.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from rl.supervision.clock import Clock
from rl_core.network.heartbeat import IoBytes

NOTICE_SECONDS = 60
MEASURE_SECONDS = 10  # between measurements, while no service reports
MAX_GAP_SECONDS = 3  # a longer one between two calls means that the launcher itself was suspended
# An idle service writes and reads fewer bytes a second than these.
MIN_WRITTEN = 2**11
MIN_READ = 2**18


class Progress(NamedTuple):
    """Holds counters that grow while a run is at work."""

    tokens: int  # that the servers have sampled
    io_bytes: IoBytes  # other than to the logs
    is_frozen: bool = False  # whether a signal has stopped some process. The others' files then prove nothing


class Watchdog:
    """Counts the seconds without progress, and raises an alarm when they are too many."""

    def __init__(self, timeout: float, measure: Callable[[], Progress], clock: Clock) -> None:
        self.timeout = timeout
        self._measure = measure
        self._clock = clock
        self.feed()

    def feed(self) -> None:
        """Notes that there has been progress."""
        self.quiet_seconds = 0.0
        self._last_call = self._clock.now()
        self._has_given_notice = False
        self._measured: Progress | None = None
        self._measured_at = 0.0  # in quiet seconds

    def alarm(self) -> Literal["notice", "deadline"] | None:
        """Call it often. The notice comes once for each silence."""
        now = self._clock.now()
        self.quiet_seconds += min(now - self._last_call, MAX_GAP_SECONDS)
        self._last_call = now

        interval = self.quiet_seconds - self._measured_at
        if interval < min(MEASURE_SECONDS, self.timeout / 8):
            return None
        progress = self._measure()
        if self._measured and _has_progressed(self._measured, progress, interval):
            self.feed()
        self._measured = progress
        self._measured_at = self.quiet_seconds

        if self.quiet_seconds >= self.timeout:
            return "deadline"
        if self.quiet_seconds >= min(NOTICE_SECONDS, self.timeout / 2) and not self._has_given_notice:
            self._has_given_notice = True
            return "notice"
        return None


def _has_progressed(before: Progress, after: Progress, seconds: float) -> bool:
    if after.tokens > before.tokens:
        return True
    if after.is_frozen:
        return False
    written = after.io_bytes.written - before.io_bytes.written
    read = after.io_bytes.read - before.io_bytes.read
    return written > MIN_WRITTEN * seconds or read > MIN_READ * seconds
