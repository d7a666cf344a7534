"""Watches the running services: shows what they report, and raises the real error when one fails or all stall."""

import time
from collections.abc import Callable

import msgspec

from rl.console import View
from rl.processes import Processes
from rl_core.errors import InputError, RunError, Stopped
from rl_core.events import Event, Tail
from rl_core.run_folder import RunFolder
from rl_core.service import describe_exit, quote_log

POLL_SECONDS = 0.2


class Supervisor:
    def __init__(self, processes: Processes, folder: RunFolder, view: View, stall_timeout: float) -> None:
        self._processes, self._folder, self._view, self._stall_timeout = processes, folder, view, stall_timeout
        self._events, self._metrics = Tail(folder.events), Tail(folder.metrics)
        self._last_progress = time.monotonic()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while True:
            reached = condition()  # first, so that all that was written before it held is shown
            self._check()
            if reached:
                return
            self._view.refresh()
            time.sleep(POLL_SECONDS)

    def _check(self) -> None:
        exits = self._exits()  # first, since a service reports its error before it exits
        events = [msgspec.json.decode(line, type=Event) for line in self._events.lines()]
        rows = [msgspec.json.decode(line) for line in self._metrics.lines()]
        for event in events:
            self._view.show_event(event)
        for row in rows:
            self._view.show_step(row)

        if failure := next((event for event in events if event.kind in ("failure", "stopped", "bad_input")), None):
            if failure.kind == "bad_input":
                raise InputError(failure.text)
            if failure.kind == "stopped" and "inference" not in exits:
                raise Stopped(f"{failure.text}\nLogs: {self._folder.logs}")
            # A server's death makes the orchestrator fail too, and the death is the cause.
            if failure.service != "orchestrator" or "inference" not in (exits := self._exits(after=0.5)):
                # vLLM answers for a crashed engine with "see stack trace (above)".
                crashed = "with status 500" in failure.text and "inference" in self._processes.running
                more = quote_log(self._folder.log("inference")) if crashed else f"Logs: {self._folder.logs}"
                raise RunError(f"the {failure.service} failed: {failure.text}\n{more}")
        for name in ("inference", "trainer", "orchestrator"):
            if name in exits:
                title = "inference server" if name == "inference" else name
                raise RunError(f"the {title} {describe_exit(exits[name], self._folder.log(name))}")

        if events or rows:
            self._last_progress = time.monotonic()
        elif time.monotonic() - self._last_progress > self._stall_timeout:
            waits = "\n".join(self._view.waits())
            raise RunError(
                f"nothing has progressed for {self._stall_timeout:g} s. If that is normal here, raise stall_timeout.\n"
                f"{waits}\nLogs: {self._folder.logs}"
            )

    def _exits(self, after: float = 0) -> dict[str, int]:
        """The services that have ended when they should not have. Inference never should."""
        time.sleep(after)
        statuses = {name: process.poll() for name, process in self._processes.running.items()}
        return {name: code for name, code in statuses.items() if code or (code == 0 and name == "inference")}
