"""Shows what the services report, and finds out when one has failed or all have stalled."""

import shutil
import time

import msgspec

from rl.console import RunConsole
from rl.services.commands import is_replica
from rl.services.processes import Processes
from rl.services.stacks import dump_stacks
from rl.supervision.restarts import ServiceFailure
from rl.supervision.watchdog import Watchdog, is_stuck
from rl_core.config import Config
from rl_core.errors import InputError, NothingToLearn
from rl_core.events import FATAL_KINDS, Event, decode_events
from rl_core.files import Tail
from rl_core.launch import Launch
from rl_core.logs import quote_log
from rl_core.run import history
from rl_core.service import DISK_FULL

NO_SPACE_BYTES = 2**16


class Monitor:
    def __init__(self, config: Config, launch: Launch, processes: Processes, view: RunConsole) -> None:
        self._folder, self._processes, self._view = launch.folder, processes, view
        self._servers, self._needs_servers = dict(launch.servers), bool(launch.channels) and not config.is_sft
        self._watchdog = Watchdog(config.stall_timeout, self._folder.logs, self.servers, processes)
        self._events = {path: Tail(path) for path in self._folder.logs.glob("events*.jsonl")}
        self._suspects: set[str] = set()
        self._last_words: dict[str, Event] = {}
        self._saw_server_error = False
        self.has_worked = False  # until then, a crash lies in the set-up
        self.go_back(launch.step)

    def servers(self) -> dict[str, str]:
        """The address of each replica."""
        return self._servers | {f"inference at {url}": url for url in self._processes.remote_servers()}

    def give_up(self, replica: str) -> None:
        self._servers.pop(replica, None)
        self._last_words.pop(replica, None)

    def go_back(self, step: int) -> None:
        self.step, self._metrics = step, Tail(self._folder.metrics)
        self._view.recall(history.steps(self._folder))

    def forget(self, service: str) -> None:
        """It starts anew."""
        self._last_words.pop(service, None)
        self._watchdog.feed()

    def catch_up(self) -> bool:
        """Shows what is new, and returns whether there was any."""
        for path in set(self._folder.logs.glob("events*.jsonl")) - self._events.keys():
            self._events[path] = Tail(path, from_start=True)
        events, rows = [line for tail in self._events.values() for line in tail.lines()], self._metrics.lines()
        for event in decode_events(events):
            self._view.show_event(event)
            if event.kind == "suspect":
                self._suspects.add(event.address)
            elif event.kind == "server_error":
                self._saw_server_error = True
            elif event.kind == "status" and event.service == "orchestrator":
                self._watchdog.trusts_environments = event.subject == "loading environments"
            elif event.kind in FATAL_KINDS and event.service in self._processes.logs:  # else its machine sees to it
                self._last_words.setdefault(event.service, event)
        for row in map(msgspec.json.decode, rows):
            self._view.show_step(row)
            self.step, self.has_worked, self._saw_server_error = row["step"], True, False
        if events or rows:
            self._watchdog.feed()
        self._view.refresh()
        return bool(events or rows)

    def check(self) -> ServiceFailure | None:
        self._processes.keep_reaper()
        # First, since a service reports its error before it exits.
        exits = self._processes.exits()
        self.catch_up()
        ended = [name for name in sorted(exits, reverse=True) if exits[name] or (is_replica(name) and exits[name] == 0)]
        if not (self._last_words or ended):
            return self._processes.trouble() or self._suspected() or self._stall()
        if DISK_FULL in exits.values() or shutil.disk_usage(self._folder.path).free < NO_SPACE_BYTES:
            return ServiceFailure("trainer", f"the disk that holds {self._folder.path} is full. Make room.", final=True)
        if self._last_words:
            return self._reported(next(iter(self._last_words.values())))
        name, status = ended[0], exits[ended[0]] or 0
        time.sleep(0.1)  # its last output may be on its way to the log
        text = f"the {title(name)} {self._processes.describe_exit(name, status)}"
        return ServiceFailure(name, text, final=status > 0 and not self.has_worked)

    def may_wait(self, seconds: float | None) -> bool:
        """For a save. With `seconds` the failure before it has been shown, so nothing more is said."""
        self.catch_up()
        if seconds is not None:
            self._watchdog.alarm()
            return self._watchdog.quiet < seconds
        if failure := self._stall():
            self._view.warn(failure.text)
        return not failure

    def _reported(self, event: Event) -> ServiceFailure:
        name, logs = event.service, f"Logs: {self._folder.logs}"
        if event.kind == "bad_input":
            return ServiceFailure(name, event.text, InputError, final=True, follow_up=event.follow_up)
        if event.kind == "stopped":
            return ServiceFailure(name, event.text, NothingToLearn, final=True, follow_up=logs)
        text = f"the {title(name)} failed: {event.text}"
        # vLLM answers for a crashed engine with "see stack trace (above)".
        if self._saw_server_error and "inference" in self._processes.running:
            text += "\n" + quote_log(self._folder.log("inference"))
        final = event.kind == "failure" or not self.has_worked
        return ServiceFailure(name, text, final=final, cause=event.text, follow_up=logs)

    def _suspected(self) -> ServiceFailure | None:
        """A replica that the orchestrator has stopped waiting for."""
        address = self._suspects.pop() if self._suspects else ""
        if address in self._processes.remote_servers():
            self._processes.suspect(address)
        elif (name := next((name for name in self._servers if self._servers[name] == address), "")) and is_stuck(
            address
        ):
            stacks = dump_stacks(self._processes, self._folder, aborted=[name])
            return ServiceFailure(name, f"the {title(name)} is stuck. Its stacks are in {stacks}")
        return None

    def _stall(self) -> ServiceFailure | None:
        watchdog = self._watchdog
        if not (alarm := watchdog.alarm()):
            return None
        frozen = watchdog.frozen()
        waits = "\n".join([*self._view.waits(), *watchdog.findings(frozen)])
        if alarm == "notice":
            self._view.warn(f"nothing has progressed for {watchdog.quiet:.0f} s.\n{waits}")
            return None
        servers = self.servers()
        stuck = [name for name, address in servers.items() if is_stuck(address)]
        stacks = dump_stacks(self._processes, self._folder, aborted=stuck[:1])
        remote = [servers[name] for name in stuck if name not in self._servers]
        for address in remote:
            self._processes.suspect(address)
        watchdog.feed()
        text = (
            f"nothing has progressed for {watchdog.timeout:g} s. If that is normal here, raise stall_timeout.\n"
            f"{waits}\nEvery stack is in {stacks}"
        )
        culprit = next(iter(stuck), "trainer")
        attached = bool(stuck) and not remote and culprit not in self._processes.running
        cause = "" if frozen else f"a stall of the {culprit}"
        return ServiceFailure(
            culprit, text, final=attached or (self._needs_servers and not servers), cause=cause, stalled=True
        )


def title(service: str) -> str:
    return service.replace("inference-", "inference replica ") if service != "inference" else "inference server"
