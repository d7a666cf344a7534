"""Calls a classic environment's tools, and tells a service's failure from an error that the model has caused.

verifiers shows the model any error of a tool as that tool's result, and goes on. If a service has failed, the rollout
would then be scored for something that is not the model's fault.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from orchestrator.worker import blame
from orchestrator.worker.protocol import Failure
from orchestrator.worker.threads import Caller


class ToolRecorder:
    """Calls tools, retries them after an outage, and records their errors."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        # Each rollout is a task of its own, and so has its own value of this variable.
        self._service_failures: ContextVar[list[Failure]] = ContextVar("service_failures")
        self._warnings: dict[tuple[str, type], str] = {}  # by the tool's name and the error's class

    @property
    def warnings(self) -> list[str]:
        """Returns a warning for the first error of each kind that the model has got as a tool's result."""
        return list(self._warnings.values())

    def begin_rollout(self) -> list[Failure]:
        """Returns a list that will collect the failures of services that the current rollout's tools meet."""
        failures: list[Failure] = []
        self._service_failures.set(failures)
        return failures

    async def call(self, tool: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        model_chose_the_host = any("://" in value for value in arguments.values() if isinstance(value, str))
        call_once = partial(self._caller.call, tool, arguments)
        try:
            if model_chose_the_host:
                return await call_once()
            return await blame.retry_outages(call_once)
        except Exception as error:
            name = getattr(tool, "__name__", "")
            failure = blame.describe(f'the tool "{name}"', error)
            if failure.blame == "model" or model_chose_the_host:
                warning = f"{failure.error}. The model gets such errors as the result."
                self._warnings.setdefault((name, type(error)), warning)
            else:
                self._service_failures.get().append(failure)
            raise
