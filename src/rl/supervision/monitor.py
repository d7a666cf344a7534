"""Shows what the services report, and finds out when one has failed or all have stalled."""

from collections import deque
from collections.abc import Mapping

import msgspec

from rl.console import RunConsole
from rl.services.commands import is_server, title
from rl.services.service import Service
from rl.supervision.clock import Clock
from rl.supervision.decision import ServiceFailure
from rl.supervision.inspector import Inspector
from rl.supervision.remote import OtherMachines
from rl.supervision.watchdog import Progress, Watchdog
from rl_core.config import Config
from rl_core.errors import InputError, NothingToLearn
from rl_core.events import FATAL_KINDS, Event, decode_events
from rl_core.files import Tail
from rl_core.launch import TEACHER, Launch
from rl_core.logs import quote_log
from rl_core.run import history
from rl_core.service import DISK_FULL

LOG_DELAY_SECONDS = 0.1  # in which a process's last output reaches its log


class Monitor:
    """Turns exit statuses, events and silence into a `ServiceFailure`. It restarts nothing itself."""

    def __init__(
        self,
        config: Config,
        launch: Launch,
        services: Mapping[str, Service],
        other_machines: OtherMachines,
        inspector: Inspector,
        console: RunConsole,
        clock: Clock,
    ) -> None:
        self._folder = launch.folder
        self._services = services
        self._other_machines = other_machines
        self._inspector = inspector
        self._console = console
        self._clock = clock
        self._own_servers = dict(launch.servers)  # those of this machine, or the one that the user has attached
        if launch.teacher:
            self._own_servers[TEACHER] = launch.teacher_address
        self._needs_remote_servers = launch.spans_machines and not config.is_sft
        self._watchdog = Watchdog(config.stall_timeout, self._measure_progress, clock)

        self._event_files = {path: Tail(path) for path in self._folder.logs.glob("events*.jsonl")}
        self._fatal_events: dict[str, Event] = {}  # the first of each service
        self._suspects: set[str] = set()  # the addresses of replicas that the orchestrator has stopped waiting for
        self._saw_server_error = False
        self._is_loading_environments = False
        self.has_trained = False  # until a step is done, a crash lies in the set-up
        self.step = launch.step
        self._metrics_file = Tail(self._folder.metrics)
        self._console.recall(history.steps(self._folder))

    def check(self) -> ServiceFailure | None:
        """Shows what is new, and returns a failure if there is one."""
        # The statuses come first, since a service reports its error before it exits.
        statuses = {name: service.poll() for name, service in self._services.items() if service.is_started}
        self.catch_up()
        exits = {name: status for name, status in statuses.items() if status is not None and _is_fault(name, status)}
        if not exits and not self._fatal_events:
            return self._other_machines.failure() or self._stuck_replica() or self._stall()

        if DISK_FULL in exits.values() or self._inspector.is_disk_full():
            return ServiceFailure("trainer", f"the disk that holds {self._folder.path} is full. Make room.", final=True)
        if self._fatal_events:
            return self._reported_failure(next(iter(self._fatal_events.values())))
        # If several have exited, the trainer is the likeliest cause, and then the orchestrator.
        name = next(name for name in ["trainer", "orchestrator", *sorted(exits)] if name in exits)
        return self._silent_exit(name, exits[name])

    def catch_up(self) -> None:
        """Shows the events and the steps that are new."""
        for path in set(self._folder.logs.glob("events*.jsonl")) - self._event_files.keys():
            self._event_files[path] = Tail(path, from_start=True)  # another machine has joined
        event_lines = [line for tail in self._event_files.values() for line in tail.lines()]
        step_lines = self._metrics_file.lines()

        rows = deque(map(msgspec.json.decode, step_lines))
        for event in decode_events(event_lines):
            while rows and event.step is not None and rows[0]["step"] <= event.step:
                self._show_step(rows.popleft())
            self._console.show_event(event)
            self._note(event)
        for row in rows:
            self._show_step(row)
        if event_lines or step_lines:
            self._watchdog.feed()
        self._console.refresh()

    def servers(self) -> dict[str, str]:
        """Returns the address of each replica and of any teacher that the run serves, by its name."""
        return self._own_servers | {f"inference at {url}": url for url in self._other_machines.servers()}

    def replicas(self) -> dict[str, str]:
        return {name: address for name, address in self.servers().items() if name != TEACHER}

    def are_servers_up(self) -> bool:
        return all(map(self._inspector.is_healthy, self.servers().values()))

    def go_back(self, step: int) -> None:
        """Takes up the run folder as it is now, with `step` as its last step."""
        self.step = step
        self._metrics_file = Tail(self._folder.metrics)
        self._console.recall(history.steps(self._folder))

    def forget_failure(self, service: str) -> None:
        self._fatal_events.pop(service, None)
        self._watchdog.feed()

    def forget_replica(self, name: str) -> None:
        self._own_servers.pop(name, None)
        self._fatal_events.pop(name, None)

    def quiet_seconds(self) -> float:
        """Returns for how long nothing has progressed, and says nothing about it."""
        self.catch_up()
        self._watchdog.alarm()
        return self._watchdog.quiet_seconds

    def has_stalled(self) -> bool:
        """Tells whether the watchdog's deadline has come, and if so shows why."""
        self.catch_up()
        failure = self._stall()
        if failure:
            self._console.warn(failure.text)
        return failure is not None

    def _show_step(self, row: history.StepRow) -> None:
        self._console.show_step(row)
        self.step = row["step"]
        self.has_trained = True
        self._saw_server_error = False

    def _note(self, event: Event) -> None:
        if event.kind == "suspect":
            self._suspects.add(event.address)
        elif event.kind == "server_error":
            self._saw_server_error = True
        elif event.kind == "status" and event.service == "orchestrator":
            self._is_loading_environments = event.subject == "loading environments"
        elif event.kind in FATAL_KINDS and event.service in self._services:  # a remote replica is its machine's care
            self._fatal_events.setdefault(event.service, event)

    def _measure_progress(self) -> Progress:
        return self._inspector.progress(self.servers(), with_environments=self._is_loading_environments)

    def _reported_failure(self, event: Event) -> ServiceFailure:
        name = event.service
        where_logs_are = f"Logs: {self._folder.logs}"
        if event.kind == "bad_input":
            return ServiceFailure(name, event.text, InputError, final=True, follow_up=event.follow_up)
        if event.kind == "stopped":
            return ServiceFailure(name, event.text, NothingToLearn, final=True, follow_up=where_logs_are)
        text = f"the {title(name)} failed: {event.text}"
        # vLLM answers for a crashed engine with "see stack trace (above)".
        if self._saw_server_error and self._is_started("inference"):
            text += "\n" + quote_log(self._folder.log("inference"))
        is_explained = event.kind == "failure"  # unlike a "crash", for which Tercet has only a traceback
        final = is_explained or not self.has_trained
        return ServiceFailure(name, text, final=final, cause=event.text, follow_up=where_logs_are)

    def _silent_exit(self, name: str, status: int) -> ServiceFailure:
        self._clock.sleep(LOG_DELAY_SECONDS)
        text = f"the {title(name)} {self._services[name].describe_exit(status)}"
        was_killed = status < 0
        return ServiceFailure(name, text, final=status != 0 and not was_killed and not self.has_trained)

    def _stuck_replica(self) -> ServiceFailure | None:
        """Follows up one of the orchestrator's suspicions."""
        if not self._suspects:
            return None
        address = self._suspects.pop()
        if address in self._other_machines.servers():
            self._other_machines.suspect(address)
        for name, own_address in self._own_servers.items():
            if own_address == address and self._inspector.is_stuck(address):
                stacks = self._inspector.dump_stacks(aborted=[name])
                return ServiceFailure(name, f"the {title(name)} is stuck. Its stacks are in {stacks}")
        return None

    def _stall(self) -> ServiceFailure | None:
        alarm = self._watchdog.alarm()
        if alarm is None:
            return None
        servers = self.servers()
        frozen = self._inspector.frozen_processes()
        waits = "\n".join([*self._console.waits(), *self._inspector.describe_servers(servers), *frozen])
        if alarm == "notice":
            self._console.warn(f"nothing has progressed for {self._watchdog.quiet_seconds:.0f} s.\n{waits}")
            return None

        stuck = [name for name, address in servers.items() if self._inspector.is_stuck(address)]
        stacks = self._inspector.dump_stacks(aborted=stuck[:1])
        stuck_elsewhere = [name for name in stuck if name not in self._own_servers]
        for name in stuck_elsewhere:
            self._other_machines.suspect(servers[name])
        self._watchdog.feed()

        culprit = stuck[0] if stuck else "trainer"
        is_attached = bool(stuck) and not stuck_elsewhere and not self._is_started(culprit)  # we cannot restart it
        has_no_server = self._needs_remote_servers and not servers
        text = (
            f"nothing has progressed for {self._watchdog.timeout:g} s. If that is normal here, raise stall_timeout.\n"
            f"{waits}\nEvery stack is in {stacks}"
        )
        cause = "" if frozen else f"a stall of the {culprit}"  # a signal from outside is no bug that would return
        return ServiceFailure(culprit, text, final=is_attached or has_no_server, cause=cause, can_still_save=True)

    def _is_started(self, name: str) -> bool:
        return name in self._services and self._services[name].is_started


def _is_fault(service: str, status: int) -> bool:
    """The trainer and the orchestrator exit with 0 when they are done. A server should never exit."""
    return status != 0 or is_server(service)
