"""Starts the requests of a synchronous batch together, in a fixed order.

Logits differ in their last digits with what else is in a pass, and now and then that changes a sampled token.
So one seed gives the same rollouts only if the passes do not depend on when each request arrived.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from inference.embedded.request import Request

PATIENCE_SECONDS, SECONDS_A_REQUEST = 2.0, 0.01  # a rollout may fail, or be slow, before its first turn


class Cohorts:
    def __init__(self, submit: Callable[..., None]) -> None:
        self._submit = submit
        self._gathering: dict[str, list[Request]] = {}
        self._started: deque[str] = deque(maxlen=256)  # whose latecomers do not wait

    def submit(self, request: Request, cohort: str) -> None:
        size = cohort.rpartition("/")[2]
        if not size.isdecimal() or cohort in self._started:
            self._submit(request)
            return
        members = self._gathering.setdefault(cohort, [])
        members.append(request)
        if len(members) >= int(size):
            self._start(cohort)
        elif len(members) == 1:
            asyncio.get_running_loop().call_later(PATIENCE_SECONDS + SECONDS_A_REQUEST * int(size), self._start, cohort)

    def _start(self, cohort: str) -> None:
        if members := self._gathering.pop(cohort, None):
            self._started.append(cohort)
            self._submit(*sorted(members, key=lambda request: (request.prompt_ids, request.seed or 0)))
