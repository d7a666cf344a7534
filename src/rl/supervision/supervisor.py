"""Keeps the services running until the orchestrator is done. What dies or stalls is started again.

A new inference server gets its weights back from the orchestrator, so no step is lost.
The trainer and the orchestrator share a checkpoint, so when either fails, both go back to it.
A vLLM that would end the run before its first step is replaced by a slower engine, if `fallback.py` offers one.
"""

import asyncio
import secrets
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import msgspec

from rl.console import RunConsole
from rl.services.commands import ServiceCommand, is_replica
from rl.services.fallback import Fallback
from rl.services.processes import Processes
from rl.supervision.monitor import Monitor, title
from rl.supervision.restarts import Restarts, ServiceFailure
from rl.supervision.rewind import release_weights, rewind
from rl_core.config import Config
from rl_core.errors import InputError, Interrupted, RunError
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.network.client import InferenceClient
from rl_core.run import checkpoints, history

POLL_SECONDS = 0.2
ECHO_SECONDS = 0.2  # a wrapper such as uv may pass on the Ctrl-C that we also got from the terminal
SAVE_SECONDS = 60  # for a save after a failure, at most
SEAL_SECONDS = 10  # that the orchestrator gets once the trainer has ended


class Supervisor:
    def __init__(
        self,
        config: Config,
        launch: Launch,
        services: Mapping[str, ServiceCommand],
        fallbacks: list[Fallback],
        processes: Processes,
        view: RunConsole,
    ) -> None:
        self._config, self._launch, self._folder = config, launch, launch.folder
        self._services, self._processes, self._view = dict(services), processes, view
        self._fallbacks = fallbacks
        self._monitor = Monitor(config, launch, processes, view)
        self._restarts = Restarts(config.max_restarts)
        self._trains = "trainer" in services and not launch.dry_run
        self._told_to_stop = 0.0  # when

    def run(self, inference_first: bool) -> None:
        with self._catching_signals():
            self._launch.save()
            self._start("orchestrator")
            for name in filter(is_replica, self._services):
                self._start(name)
            if inference_first:
                self._supervise(
                    lambda: all(asyncio.run(_is_healthy(each)) for each in self._monitor.servers().values())
                )
            if "trainer" not in self._processes.exits():
                self._start("trainer")
            self._supervise(lambda: False)
            if self._trains and not self._folder.final.exists():
                raise Interrupted("stopped.")

    def _supervise(self, enough: Callable[[], bool]) -> None:
        while not self._told_to_stop:
            # First, so that all that was written before it held is shown.
            done = self._processes.running["orchestrator"].poll() == 0 or enough()
            failure = self._monitor.check()
            if done or (failure and self._trains and self._folder.final.exists() and not failure.final):
                return
            if failure and not self._told_to_stop:
                self._recover(failure)
            time.sleep(POLL_SECONDS)
        if not self._trains:
            raise Interrupted("stopped.")
        self._view.say("stopping: the step in training is finished and saved. Ctrl-C again exits at once.", "yellow")
        self._save(None)
        if not self._folder.final.exists():
            raise Interrupted("stopped.")

    def _recover(self, failure: ServiceFailure) -> None:
        """Returns once what failed has been started again, or raises why it is not."""
        name, alone = failure.service, is_replica(failure.service)
        if failure.stalled and not alone:
            self._save(min(SAVE_SECONDS, self._config.stall_timeout))
        saved = history.last_saved_step(self._folder)
        refusal = self._restarts.refusal(failure, self._monitor.step, saved)
        if refusal is not None and alone and self._fallbacks and not self._monitor.has_worked:
            self._fall_back(failure)
            return
        if refusal is not None and alone and self._monitor.step and len(self._monitor.servers()) > 1:
            self._view.note_restart(f"{failure.text}\nThe run goes on without it.")
            self._processes.end(name)
            self._monitor.give_up(name)
            return
        if refusal is not None or not (alone or self._trains):
            if alone:
                self._save(min(SAVE_SECONDS, self._config.stall_timeout))
            raise failure.kind(f"{failure.text}\n{refusal or ''}".strip(), failure.follow_up)
        self._view.note_restart(f"{failure.text}\n{failure.follow_up}".strip())
        if alone:
            self._processes.end(name)
            self._view.say(f"restarting the {title(name)}. No step is lost.", "yellow")
            self._start(name)
        elif not self._folder.final.exists():
            self._roll_back()

    def _fall_back(self, failure: ServiceFailure) -> None:
        fallback, name = self._fallbacks.pop(0), failure.service
        self._processes.end(name)
        text = f"{failure.text}\nThe run goes on with {fallback.name}, {fallback.cost}."
        Reporter(self._folder.events, name).write("warning", text)
        self._view.fallback = f"vLLM failed to start, so {fallback.name} sampled, {fallback.cost}"
        self._launch = msgspec.structs.replace(self._launch, sizes=fallback.sizes)
        self._launch.save()
        self._services[name] = fallback.service
        self._restarts = Restarts(self._config.max_restarts)
        self._start(name)

    def _roll_back(self) -> None:
        self._processes.end("trainer")
        self._processes.end("orchestrator")
        self._monitor.catch_up()
        try:
            checkpoint = checkpoints.newest(self._folder, self._view.warn)
        except InputError as error:
            raise RunError(str(error)) from None
        step = checkpoint.step if checkpoint else 0
        release_weights(self._folder, self._monitor.servers().values())
        rewind(self._folder, step)
        self._launch = msgspec.structs.replace(self._launch, step=step, restarted=True, attempt=secrets.token_hex(8))
        self._launch.save()
        self._monitor.go_back(step)
        where = f"the checkpoint of step {step}" if step else "the start, since there is no checkpoint yet"
        self._view.say(f"restarting the trainer and the orchestrator from {where}", "yellow")
        self._start("orchestrator")
        self._start("trainer")

    def _start(self, name: str) -> None:
        if service := self._services.get(name):
            self._monitor.forget(name)
            self._processes.start(name, service)

    def _save(self, seconds: float | None) -> None:
        """Asks for a checkpoint of the step that the trainer has reached. The orchestrator then ends.

        It gives up after so many seconds without progress, or without `seconds` when the watchdog does.
        """
        orchestrator = self._processes.running.get("orchestrator")
        if not (self._trains and orchestrator and "trainer" in self._processes.exits()):
            return
        orchestrator.send_signal(signal.SIGTERM)
        alone = 0.0
        self._monitor.forget("trainer")
        while orchestrator.poll() is None and alone < SEAL_SECONDS and self._monitor.may_wait(seconds):
            time.sleep(POLL_SECONDS)
            alone += POLL_SECONDS * bool(self._processes.exits()["trainer"])
        self._monitor.catch_up()

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def stop(*_: object) -> None:
            if self._told_to_stop and time.monotonic() - self._told_to_stop > ECHO_SECONDS:
                raise KeyboardInterrupt
            self._told_to_stop = self._told_to_stop or time.monotonic()

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup. It may come twice
            signal.signal(signal.SIGHUP, lambda *_: None if self._told_to_stop else stop())
        try:
            yield
        finally:
            interrupt_on_signals()


def interrupt_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # a shell starts background jobs, and so theirs, deaf to SIGINT
        signal.signal(number, signal.default_int_handler)


async def _is_healthy(address: str) -> bool:
    async with InferenceClient(address) as client:
        return await client.is_healthy()
