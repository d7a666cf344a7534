"""Defines what the supervisor can do with a service, whether that runs on this machine or on others."""

from dataclasses import dataclass
from typing import Protocol

from rl.services.commands import ServiceCommand
from rl.services.processes import Processes
from rl_core.launch import Launch
from rl_core.logs import describe_exit


class Service(Protocol):
    """Stands for the orchestrator, the trainer with all its ranks, or one inference replica."""

    @property
    def is_started(self) -> bool:
        """Tells whether it has been started, and not stopped since. It may have exited by itself."""

    def start(self, launch: Launch) -> None: ...

    def poll(self) -> int | None:
        """Returns the exit status of a started service, or None while it runs. A signal gives a negative one."""

    def describe_exit(self, status: int) -> str:
        """Returns the end of a sentence that begins with the service's name."""

    def ask_to_finish(self) -> None:
        """Has it end in good order, as a scheduler would ask. The orchestrator then has the trainer save."""

    def stop(self) -> None:
        """Ends it now, with all that it has started. Nothing is saved."""


@dataclass
class LocalService:
    """Runs a service as a process of this machine."""

    name: str
    command: ServiceCommand
    processes: Processes

    @property
    def is_started(self) -> bool:
        return self.name in self.processes.running

    def start(self, launch: Launch) -> None:
        launch.save()  # the command names this file
        self.processes.start(self.name, self.command)

    def poll(self) -> int | None:
        self.processes.keep_reaper_alive()
        return self.processes.running[self.name].poll()

    def describe_exit(self, status: int) -> str:
        return describe_exit(status, self.command.log)

    def ask_to_finish(self) -> None:
        self.processes.running[self.name].terminate()

    def stop(self) -> None:
        self.processes.end(self.name)
