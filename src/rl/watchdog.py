"""Tells a stalled run from a slow one.

Progress is a report from a service, a token from the inference server, or a file that is being read or written,
as in a download. Using the processor is not, since a deadlock may spin.
"""

import asyncio
import time
from contextlib import suppress
from typing import Literal

import psutil

from rl.processes import Processes
from rl_core.client import InferenceClient, InferenceError, ServerLost
from rl_core.config import Sampling
from rl_core.messages import Weights
from rl_core.service import Launch

NOTICE_SECONDS = 60
LOOK_SECONDS = 10  # between looks at the server and the files, while no service reports
MAX_GAP_SECONDS = 3  # a longer one means that the launcher itself was suspended
ANSWER_SECONDS = 10
MIN_WRITTEN, MIN_READ = 2**11, 2**18  # bytes a second, above what an idle service causes


class Watchdog:
    def __init__(self, timeout: float, launch: Launch, processes: Processes) -> None:
        self.timeout, self._processes = timeout, processes
        self._logs, self._address = launch.folder.logs, "" if launch.endpoint else launch.inference_address
        self._activity: tuple[int, int] | None = None  # of the server, if it answered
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
        if before and _has_moved(before, counts, self.quiet - self._looked):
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
        requests = self._activity[1] if self._activity else None
        server = {None: "does not answer", 0: "waiting for requests"}.get(
            requests, f"{requests} requests, no new token"
        )
        stopped = [f"{name}: process {pid} is stopped by a signal" for name, pid in frozen]
        return [f"inference: {server}"] * bool(self._address) + stopped

    def server_is_stuck(self) -> bool:
        """vLLM's /health stays green while its engine hangs, so it is asked for a token."""

        async def ask() -> None:
            async with asyncio.timeout(ANSWER_SECONDS), InferenceClient(self._address) as client:
                await client.sample(Weights((await client.models())[0]["id"], 0), [1], Sampling(max_tokens=1), 0)

        try:
            if self._address:
                asyncio.run(ask())
        except (InferenceError, TimeoutError) as error:
            return isinstance(error, ServerLost | TimeoutError)
        return False

    def _count(self) -> tuple[int, int, int]:
        """Tokens sampled, bytes written other than to the logs, and bytes read."""

        async def ask() -> tuple[int, int]:
            async with asyncio.timeout(2), InferenceClient(self._address) as client:
                return await client.activity()

        self._activity = None
        with suppress(InferenceError, TimeoutError):
            self._activity = asyncio.run(ask()) if self._address else None
        written, read = -sum(log.stat().st_size for log in self._logs.glob("*.log")), 0
        # A server that is up writes its answers to us, and is judged by its tokens.
        names = [name for name in self._processes.running if name != "inference" or not self._activity]
        for process in (process for name in names for process in self._processes.members(name)):
            with suppress(psutil.Error, AttributeError):  # only Linux counts them
                if not process.name().startswith("wandb"):
                    counters = process.io_counters()
                    written, read = written + counters.write_chars, read + counters.read_chars
        return self._activity[0] if self._activity else self._counts[0] if self._counts else 0, written, read


def _has_moved(before: tuple[int, int, int], after: tuple[int, int, int], seconds: float) -> bool:
    tokens, written, read = (new - old for old, new in zip(before, after, strict=True))
    return tokens > 0 or written > MIN_WRITTEN * seconds or read > MIN_READ * seconds
