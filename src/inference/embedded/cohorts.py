"""Starts the requests of a synchronous batch together, in a fixed order.

Logits differ in their last digits with what else is in a pass, and now and then that changes a sampled token.
So one seed gives the same rollouts only if the passes do not depend on when each request arrived.
A cohort is the first turns of one batch's rollouts. Each of them carries the cohort's name, which ends in "/SIZE".
"""

import asyncio
from collections import deque
from collections.abc import Callable

from inference.embedded.request import Request

# A rollout may fail, or be slow, before its first turn. So a cohort waits only this long for its last member.
TIMEOUT_SECONDS = 2.0
EXTRA_SECONDS_PER_MEMBER = 0.01


class CohortGate:
    """Holds requests back until their cohort is complete, and then submits them all in one call."""

    def __init__(self, submit: Callable[..., None]) -> None:
        self._submit = submit
        self._waiting: dict[str, list[Request]] = {}
        self._started: deque[str] = deque(maxlen=256)  # the latecomers of these cohorts do not wait

    def submit(self, request: Request, cohort: str) -> None:
        _, _, stated_size = cohort.rpartition("/")
        if not stated_size.isdecimal() or cohort in self._started:
            self._submit(request)
            return
        size = int(stated_size)
        members = self._waiting.setdefault(cohort, [])
        members.append(request)
        if len(members) >= size:
            self._start(cohort)
        elif len(members) == 1:
            timeout = TIMEOUT_SECONDS + EXTRA_SECONDS_PER_MEMBER * size
            asyncio.get_running_loop().call_later(timeout, self._start, cohort)

    def _start(self, cohort: str) -> None:
        members = self._waiting.pop(cohort, None)
        if not members:  # the timeout came after the cohort was complete
            return
        self._started.append(cohort)
        members.sort(key=lambda request: (request.prompt_ids, request.seed or 0))
        self._submit(*members)
