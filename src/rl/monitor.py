"""Shows what the services report, and finds out when one has failed or all have stalled."""

import shutil
import time
from contextlib import suppress

import msgspec

from rl.console import View
from rl.processes import Processes
from rl.restarts import Failure
from rl.stacks import dump_stacks
from rl.watchdog import Watchdog
from rl_core import files
from rl_core.config import Config
from rl_core.errors import InputError, Stopped
from rl_core.events import LAST_WORDS, Event, Tail
from rl_core.service import DISK_FULL, Launch, describe_exit, quote_log

TITLES = {"trainer": "trainer", "orchestrator": "orchestrator", "inference": "inference server"}
NO_SPACE_BYTES = 2**16


class Monitor:
    def __init__(self, config: Config, launch: Launch, processes: Processes, view: View) -> None:
        self._folder, self._processes, self._view = launch.folder, processes, view
        self._watchdog = Watchdog(config.stall_timeout, launch, processes)
        self._events = Tail(self._folder.events)
        self._last_words: dict[str, Event] = {}
        self._has_worked = False  # until then, a crash lies in the set-up
        self.go_back(launch.step)

    def go_back(self, step: int) -> None:
        self.step, self._metrics = step, Tail(self._folder.metrics)
        self._view.recall(files.read_rows(self._folder.metrics))

    def forget(self, service: str) -> None:
        """It starts anew."""
        self._last_words.pop(service, None)
        self._watchdog.feed()

    def catch_up(self) -> bool:
        """Shows what is new, and returns whether there was any."""
        events, rows = self._events.lines(), self._metrics.lines()
        for line in events:
            with suppress(msgspec.DecodeError):  # torn by a full disk
                event = msgspec.json.decode(line, type=Event)
                self._view.show_event(event)
                if event.kind in LAST_WORDS:
                    self._last_words.setdefault(event.service, event)
        for row in map(msgspec.json.decode, rows):
            self._view.show_step(row)
            self.step, self._has_worked = row["step"], True
        if events or rows:
            self._watchdog.feed()
        self._view.refresh()
        return bool(events or rows)

    def check(self) -> Failure | None:
        self._processes.keep_reaper()
        # First, since a service reports its error before it exits.
        exits = {name: process.poll() for name, process in self._processes.running.items()}
        self.catch_up()
        ended = [name for name in TITLES if exits.get(name) or (name == "inference" and exits.get(name) == 0)]
        if not (self._last_words or ended):
            return self._stall()
        if DISK_FULL in exits.values() or shutil.disk_usage(self._folder.path).free < NO_SPACE_BYTES:
            return Failure("trainer", f"the disk that holds {self._folder.path} is full. Make room.", final=True)
        if self._last_words:
            return self._reported(next(iter(self._last_words.values())))
        name, status = ended[0], exits[ended[0]] or 0
        time.sleep(0.1)  # its last output may be on its way to the log
        text = f"the {TITLES[name]} {describe_exit(status, self._folder.log(name))}"
        return Failure(name, text, final=status > 0 and not self._has_worked)

    def _reported(self, event: Event) -> Failure:
        name, logs = event.service, f"Logs: {self._folder.logs}"
        if event.kind == "bad_input":
            return Failure(name, event.text, InputError, final=True)
        if event.kind == "stopped":
            return Failure(name, f"{event.text}\n{logs}", Stopped, final=True)
        # vLLM answers for a crashed engine with "see stack trace (above)".
        if "with status 500" in event.text and "inference" in self._processes.running:
            logs = quote_log(self._folder.log("inference"))
        final = event.kind == "failure" or not self._has_worked
        return Failure(name, f"the {TITLES[name]} failed: {event.text}\n{logs}", final=final, cause=event.text)

    def _stall(self) -> Failure | None:
        watchdog = self._watchdog
        if not (alarm := watchdog.alarm()):
            return None
        frozen = watchdog.frozen()
        waits = "\n".join([*self._view.waits(), *watchdog.findings(frozen)])
        if alarm == "notice":
            self._view.warn(f"nothing has progressed for {watchdog.quiet:.0f} s.\n{waits}")
            return None
        server_is_stuck = watchdog.server_is_stuck()
        ours = "inference" in self._processes.running
        stacks = dump_stacks(self._processes, self._folder, abort_vllm=server_is_stuck)
        text = (
            f"nothing has progressed for {watchdog.timeout:g} s. If that is normal here, raise stall_timeout.\n"
            f"{waits}\nEvery stack is in {stacks}"
        )
        culprit = "inference" if server_is_stuck else "trainer"
        cause = "" if frozen else f"a stall of the {culprit}"
        return Failure(culprit, text, final=server_is_stuck and not ours, cause=cause, stalled=True)
