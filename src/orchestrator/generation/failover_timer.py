"""This module says when to stop waiting for a silent replica, and send its requests to another.

A frozen server, or one on a lost machine, never fails a request, so only time tells. The timer gives no verdict on
the server. The launcher that owns the process decides whether it is stuck, and whether to restart it.
"""

import time
from collections.abc import Callable

NO_ANSWER_SECONDS = 30
NO_TOKEN_SECONDS = 120


class FailoverTimer:
    """Expires when a replica has long answered no poll, or has long sampled no token although it has requests."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._tokens = 0
        self.reset()

    def reset(self) -> None:
        """Starts afresh. Silence counts only while we wait for the replica, and another could take over."""
        now = self._clock()
        self._polled_at = now
        self._answered_at = now
        self._progressed_at = now

    def start_poll(self) -> None:
        """Dates the poll that is about to be sent. The time that it takes counts toward the next one."""
        self._polled_at = self._clock()

    def finish_poll(self, tokens: int | None, expects_tokens: bool) -> None:
        """Takes the replica's count of all the tokens that it has sampled, or None if it did not answer."""
        if tokens is not None:
            self._answered_at = self._polled_at
            if tokens != self._tokens:
                self._tokens = tokens
                self._progressed_at = self._polled_at
        if not expects_tokens:
            self._progressed_at = self._polled_at

    @property
    def expired(self) -> bool:
        without_answer = self._polled_at - self._answered_at
        without_token = self._polled_at - self._progressed_at
        return without_answer > NO_ANSWER_SECONDS or without_token > NO_TOKEN_SECONDS
