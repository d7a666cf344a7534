"""Tells a stalled run from a slow one.

Progress is a report from a service, a token from the inference server, or a file that is being read or written,
as in a download or a save. Using the processor is not, since a deadlock may spin. Nor are the files of an
environment that has loaded, since it may keep a log.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import starmap
from pathlib import Path
from typing import Literal

import psutil

from rl.services.processes import Processes
from rl_core.config import Sampling
from rl_core.messages import Weights
from rl_core.network.client import InferenceClient, InferenceError, ServerLost

NOTICE_SECONDS = 60
LOOK_SECONDS = 10  # between looks at the server and the files, while no service reports
MAX_GAP_SECONDS = 3  # a longer one means that the launcher itself was suspended
ANSWER_SECONDS = 10
MIN_WRITTEN, MIN_READ = 2**11, 2**18  # bytes a second, above what an idle service causes


class Watchdog:
    def __init__(self, timeout: float, logs: Path, servers: Callable[[], dict[str, str]], processes: Processes) -> None:
        self.timeout, self._logs, self._servers, self._processes = timeout, logs, servers, processes
        self._activity: dict[str, tuple[int, int]] = {}  # of each server that answered
        self._tokens: dict[str, int] = {}
        self.trusts_environments = False
        self.feed()

    def feed(self) -> None:
        self.quiet, self._ticked, self._noticed = 0.0, time.monotonic(), False
        self._looked = 0.0
        self._counts: tuple[int, int, int] | None = None

    def alarm(self) -> Literal["notice", "deadline"] | None:
        """Call it often. The notice comes once for each silence."""
        now = time.monotonic()
        self.quiet, self._ticked = self.quiet + min(now - self._ticked, MAX_GAP_SECONDS), now
        if self.quiet - self._looked < min(LOOK_SECONDS, self.timeout / 8):
            return None
        before, counts = self._counts, self._count()
        if before and (
            counts[0] > before[0] or (_has_moved(before, counts, self.quiet - self._looked) and not self.frozen())
        ):
            self.feed()
        self._looked, self._counts = self.quiet, counts
        if self.quiet >= self.timeout:
            return "deadline"
        if self.quiet >= min(NOTICE_SECONDS, self.timeout / 2) and not self._noticed:
            self._noticed = True
            return "notice"
        return None

    def frozen(self) -> list[tuple[str, int]]:
        found = []
        for name in self._processes.running:
            for process in self._processes.members(name):
                with suppress(psutil.Error):
                    found += [(name, process.pid)] * (process.status() == psutil.STATUS_STOPPED)
        return found

    def findings(self, frozen: list[tuple[str, int]]) -> list[str]:
        """What the services cannot say of themselves."""

        def state(name: str) -> str:
            requests = self._activity[name][1] if name in self._activity else None
            known = {None: "does not answer", 0: "waiting for requests"}
            return f"{name}: " + known.get(requests, f"{requests} requests, no new token")

        return [
            *map(state, self._servers()),
            *(f"{name}: process {pid} is stopped by a signal" for name, pid in frozen),
        ]

    def _count(self) -> tuple[int, int, int]:
        """Tokens sampled, bytes written other than to the logs, and bytes read."""

        async def ask(name: str, address: str) -> None:
            with suppress(InferenceError, TimeoutError):
                async with asyncio.timeout(2), InferenceClient(address) as client:
                    self._activity[name] = await client.activity()
                self._tokens[name] = self._activity[name][0]

        async def ask_all() -> None:
            await asyncio.gather(*starmap(ask, self._servers().items()))

        self._activity = {}
        asyncio.run(ask_all())
        # A server that is up writes its answers to us, and is judged by its tokens.
        written, read = self._processes.moved(self._activity, self.trusts_environments)
        return sum(self._tokens.values()), written - sum(log.stat().st_size for log in self._logs.glob("*.log")), read


def is_stuck(address: str) -> bool:
    """vLLM's /health stays green while its engine hangs, so it is asked for a token."""

    async def ask() -> None:
        async with asyncio.timeout(ANSWER_SECONDS), InferenceClient(address) as client:
            await client.sample(Weights((await client.models())[0]["id"], 0), [1], Sampling(max_tokens=1), 0)

    try:
        asyncio.run(ask())
    except (InferenceError, TimeoutError) as error:
        return isinstance(error, ServerLost | TimeoutError)
    return False


def _has_moved(before: tuple[int, int, int], after: tuple[int, int, int], seconds: float) -> bool:
    _, written, read = (new - old for old, new in zip(before, after, strict=True))
    return written > MIN_WRITTEN * seconds or read > MIN_READ * seconds
