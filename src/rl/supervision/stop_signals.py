"""Turns Ctrl-C and a scheduler's signals into a request to stop, so that the run can save first."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

ECHO_SECONDS = 0.2  # a wrapper such as uv may pass on the Ctrl-C that we also got from the terminal


@contextmanager
def catching_stop_signals() -> Iterator[Callable[[], bool]]:
    """Provides a function that tells whether a signal has come. A second Ctrl-C raises KeyboardInterrupt."""
    first_signal_at: float | None = None

    def on_hang_up(*_: object) -> None:
        nonlocal first_signal_at
        if first_signal_at is None:
            first_signal_at = time.monotonic()

    def on_interrupt(*_: object) -> None:
        if first_signal_at is not None and time.monotonic() - first_signal_at > ECHO_SECONDS:
            raise KeyboardInterrupt
        on_hang_up()

    signal.signal(signal.SIGINT, on_interrupt)
    signal.signal(signal.SIGTERM, on_interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it. It may come twice, and must not hurry us
        signal.signal(signal.SIGHUP, on_hang_up)
    try:
        yield lambda: first_signal_at is not None
    finally:
        interrupt_on_signals()


def interrupt_on_signals() -> None:
    """Makes SIGINT and SIGTERM raise KeyboardInterrupt. A shell starts its background jobs deaf to SIGINT."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
