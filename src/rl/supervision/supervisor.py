"""Keeps the services running until the orchestrator is done.

The monitor finds a failure, `decision.py` says what follows, and the supervisor does it.
A new inference server gets its weights back from the orchestrator, so no step is lost.
The trainer and the orchestrator share a checkpoint, so when either fails, both go back to it.
If the services take turns, a new server needs the whole device, so the others save and start again with it.
"""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from rl.console import RunConsole
from rl.services.commands import is_replica, is_server, title
from rl.services.fallback import Fallback
from rl.services.service import Service
from rl.supervision.clock import Clock
from rl.supervision.decision import Action, RestartHistory, ServiceFailure, Situation, decide
from rl.supervision.monitor import Monitor
from rl.supervision.rewind import release_weights, rewind
from rl_core.config import Config
from rl_core.errors import InputError, Interrupted, RunError
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.run import checkpoints, history

POLL_SECONDS = 0.2
SAVE_SECONDS = 60  # without progress, after which a save that follows a failure is given up
COMMIT_SECONDS = 10  # that the orchestrator gets to commit a checkpoint, once the trainer has died


@dataclass
class Supervisor:
    """Starts the services, and starts again those that die or stall."""

    config: Config
    launch: Launch
    services: dict[str, Service]  # the monitor watches the same dictionary
    fallbacks: list[tuple[Fallback, Service]]  # in the order in which they replace a vLLM that cannot start
    monitor: Monitor
    console: RunConsole
    clock: Clock
    is_told_to_stop: Callable[[], bool]
    _restarts: RestartHistory = field(default_factory=RestartHistory)

    def run(self, inference_first: bool = False) -> None:
        """Returns when the orchestrator has ended well. Otherwise it raises an error that says why not."""
        self._start("orchestrator")
        for name in filter(is_server, self.services):
            self._start(name)
        if inference_first:  # vLLM measures the GPU's free memory, which a loading trainer would disturb
            self._supervise(until=self.monitor.are_servers_up)
        if "trainer" in self.services and not self.services["trainer"].is_started:
            self._start("trainer")
        self._supervise(until=lambda: False)
        if self._trains and not self._has_result():
            raise Interrupted("stopped.")

    @property
    def _trains(self) -> bool:
        """An eval and a dry run do not, so they have nothing to save or to go back to."""
        return "trainer" in self.services and not self.launch.dry_run

    def _has_result(self) -> bool:
        return self.launch.folder.final.exists()

    def _supervise(self, until: Callable[[], bool]) -> None:
        while not self.is_told_to_stop():
            # This is asked before the check, which then shows all that the services wrote until they were done.
            is_done = self.services["orchestrator"].poll() == 0 or until()
            failure = self.monitor.check()
            if is_done:
                return
            if failure and not failure.final and self._trains and self._has_result():
                return  # only the clearing up has failed
            if failure and not self.is_told_to_stop():
                self._recover(failure)
            self.clock.sleep(POLL_SECONDS)
        self._stop_in_good_order()

    def _recover(self, failure: ServiceFailure) -> None:
        """Returns once the run can go on, or raises why it cannot."""
        name = failure.service
        if failure.can_still_save and not is_server(name):
            self._save_after_failure()
        decision = decide(failure, self._situation(), self._restarts)
        self._restarts = decision.history

        match decision.action:
            case Action.RESTART_REPLICA:
                self.console.note_restart(f"{failure.text}\n{failure.follow_up}".strip())
                with self._device_left_to(name):
                    self._stop(name)
                    self.console.say(f"restarting the {title(name)}. No step is lost.", "yellow")
                    self._start(name)
            case Action.FALL_BACK:
                with self._device_left_to(name):
                    self._fall_back(failure)
            case Action.DROP_REPLICA:
                self.console.note_restart(f"{failure.text}\nThe run goes on without it.")
                self._stop(name)
                self.monitor.forget_replica(name)
            case Action.ROLL_BACK:
                self.console.note_restart(f"{failure.text}\n{failure.follow_up}".strip())
                if not self._has_result():  # the save may have been of the last step
                    self._roll_back()
            case Action.END_RUN:
                if is_server(name):  # the trainer and the orchestrator still work
                    self._save_after_failure()
                raise failure.error_type(f"{failure.text}\n{decision.reason}".strip(), failure.follow_up)

    @contextmanager
    def _device_left_to(self, server: str) -> Iterator[None]:
        if not (self.launch.sizes.takes_turns and is_replica(server)):
            yield
            return
        self._save_after_failure()
        self._stop("trainer")
        self._stop("orchestrator")
        yield
        if not self._has_result():  # the save may have been of the last step
            self._roll_back()

    def _situation(self) -> Situation:
        return Situation(
            step=self.monitor.step,
            saved_step=history.last_saved_step(self.launch.folder),
            max_restarts=self.config.max_restarts,
            can_roll_back=self._trains,
            can_fall_back=bool(self.fallbacks) and not self.monitor.has_trained,
            can_spare_replica=self.monitor.step > 0 and len(self.monitor.replicas()) > 1,
        )

    def _fall_back(self, failure: ServiceFailure) -> None:
        name = failure.service
        fallback, service = self.fallbacks.pop(0)
        self._stop(name)
        text = f"{failure.text}\nThe run goes on with {fallback.name}, {fallback.cost}."
        Reporter(self.launch.folder.events, name).write("warning", text)
        self.console.fallback = f"vLLM failed to start, so {fallback.name} sampled, {fallback.cost}"
        self.launch = replace(self.launch, sizes=fallback.sizes)
        self.services[name] = service
        self._start(name)

    def _roll_back(self) -> None:
        folder = self.launch.folder
        self._stop("trainer")
        self._stop("orchestrator")
        self.monitor.catch_up()
        try:
            checkpoint = checkpoints.newest(folder, self.console.warn)
        except InputError as error:  # the user has done nothing wrong here
            raise RunError(str(error)) from None
        step = checkpoint.step if checkpoint else 0

        release_weights(folder, self.monitor.replicas().values())
        rewind(folder, step)
        self.launch = replace(self.launch, step=step, restarted=True, attempt=secrets.token_hex(8))
        self.monitor.go_back(step)
        where = f"the checkpoint of step {step}" if step else "the start, since there is no checkpoint yet"
        self.console.say(f"restarting the trainer and the orchestrator from {where}", "yellow")
        self._start("orchestrator")
        self._start("trainer")

    def _stop_in_good_order(self) -> None:
        if self._trains:
            text = "stopping: the step in training is finished and saved. Ctrl-C again exits at once."
            self.console.say(text, "yellow")
            self._save(gives_up=self.monitor.has_stalled)
        if not (self._trains and self._has_result()):
            raise Interrupted("stopped.")

    def _save_after_failure(self) -> None:
        patience = min(SAVE_SECONDS, self.config.stall_timeout)
        self._save(gives_up=lambda: self.monitor.quiet_seconds() >= patience)

    def _save(self, gives_up: Callable[[], bool]) -> None:
        """Asks for a checkpoint of the step that the trainer has reached. The orchestrator then ends."""
        if not self._trains:
            return
        orchestrator, trainer = self.services["orchestrator"], self.services["trainer"]
        if not (orchestrator.is_started and trainer.is_started):
            return
        orchestrator.ask_to_finish()
        self.monitor.forget_failure("trainer")
        seconds_without_trainer = 0.0
        while orchestrator.poll() is None and seconds_without_trainer < COMMIT_SECONDS and not gives_up():
            self.clock.sleep(POLL_SECONDS)
            if trainer.poll() not in (None, 0):
                seconds_without_trainer += POLL_SECONDS
        self.monitor.catch_up()

    # A replica on another machine is not among `services`. The monitor has asked that machine to restart it.

    def _start(self, name: str) -> None:
        if name in self.services:
            self.monitor.forget_failure(name)
            self.services[name].start(self.launch)

    def _stop(self, name: str) -> None:
        if name in self.services:
            self.services[name].stop()
