"""Defines what supervision needs to know of a run's other machines."""

from typing import Protocol

from rl.supervision.decision import ServiceFailure
from rl_core.network.heartbeat import IoBytes


class OtherMachines(Protocol):
    """Reports on what runs elsewhere. An inference machine restarts its own servers, and may come and go."""

    def servers(self) -> list[str]:
        """Returns the URLs of their replicas."""

    def suspect(self, url: str) -> None:
        """Asks a replica's machine to restart it, if it is stuck."""

    def failure(self) -> ServiceFailure | None:
        """Returns a failure that a machine has reported, and that no exit status shows."""

    def io_bytes(self) -> IoBytes: ...


class NoOtherMachines:
    """Stands for the other machines of a run that has only one."""

    def servers(self) -> list[str]:
        return []

    def suspect(self, url: str) -> None:
        pass

    def failure(self) -> ServiceFailure | None:
        return None

    def io_bytes(self) -> IoBytes:
        return IoBytes()
