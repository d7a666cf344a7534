"""Decides who is to blame for an error, and tries again when it is an outside service.

Only an outage is not the model's fault: a lost connection, a service's time-out, a 429 or a 5xx.
A 401 or 403 means wrong credentials, which no rollout can cure. Every other error belongs to the rollout.
"""

import asyncio
import re
import traceback
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TypeVar

from orchestrator.worker.protocol import Blame, Failure

RETRY_PAUSES = (1.0, 4.0, 16.0)  # seconds
MAX_ERROR_LENGTH = 500
# These are listed by package and name, so that none has to be imported.
# The name alone would not do, since graders often define a TimeoutException of their own.
LOST_CONNECTION_ERRORS = {
    "builtins": {"ConnectionError"},
    "socket": {"gaierror"},
    "http": {"IncompleteRead"},
    "httpx": {"NetworkError", "RemoteProtocolError", "TimeoutException"},
    "requests": {"ChunkedEncodingError", "ConnectionError", "Timeout"},
    "aiohttp": {"ClientConnectionError", "ClientPayloadError"},
    "openai": {"APIConnectionError"},
    "anthropic": {"APIConnectionError"},
    "verifiers": {"TunnelError"},
}
LOST_CONNECTION_LINE = re.compile(r"^[ |]*[\w.]*(Connect\w*Error|(Connect|Read)Timeout|ReadError)\b", re.MULTILINE)
NETWORK_CODE = {"aiohttp", "anthropic", "httpcore", "httpx", "openai", "urllib3", "socket.py", "ssl.py"}
URL_HOST = re.compile(r"://([\w.:-]*\w)")

Result = TypeVar("Result")


def describe(culprit: str, error: BaseException, in_reward: bool = False, model_text: str = "") -> Failure:
    """Returns the Failure for an exception that `culprit` has raised."""
    text = first_line(f"{culprit} raised {type(error).__name__}: {error}")
    details = "".join(traceback.format_exception(error))
    return Failure(text, details, blame(error, model_text), in_reward)


def first_line(text: str) -> str:
    return text.splitlines()[0][:MAX_ERROR_LENGTH]


def blame(error: BaseException, model_text: str = "") -> Blame:
    """Returns who is to blame for an exception. `model_text` is what the model has written in this rollout."""
    causes = list(_with_causes(error))
    # A host that the model has named was its own choice, so whatever that host does is the model's fault.
    for host in URL_HOST.findall(model_text):
        if any(host.lower() in _address_text(cause) for cause in causes):
            return "model"
    for cause in causes:
        status = _http_status(cause)
        if status is not None:
            return blame_status(status)
        if _is_lost_connection(cause):
            return "outage"
    # A plain time-out may be a slow service, or the model's endless loop. The stack shows which.
    if isinstance(error, TimeoutError) and any(_was_in_network_code(cause) for cause in causes):
        return "outage"
    return "model"


def blame_status(status: int) -> Blame:
    """Returns who is to blame for an HTTP error status."""
    if status in (401, 403):
        return "credentials"
    if status in (408, 429) or status >= 500:
        return "outage"
    return "model"


def blame_record(status: int | None, traceback_text: str) -> Blame:
    """Returns who is to blame for an error of which verifiers v1 has kept only a status and the traceback's text."""
    if status:
        return blame_status(status)
    return "outage" if LOST_CONNECTION_LINE.search(traceback_text) else "model"


async def retry_outages(call: Callable[[], Awaitable[Result]], model_text: str = "") -> Result:
    """Repeats a call while it meets an outage, and raises the last error."""
    for pause in RETRY_PAUSES:
        try:
            return await call()
        except Exception as error:
            if blame(error, model_text) != "outage":
                raise
        await asyncio.sleep(pause)
    return await call()


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    """Yields an error and all that it wraps. verifiers' judge, for one, wraps each error in a RuntimeError."""
    pending = [error]
    seen = set()
    while pending:
        current = pending.pop()
        if id(current) in seen:
            continue
        seen.add(id(current))
        yield current
        cause = current.__cause__ or current.__context__
        grouped = getattr(current, "exceptions", ())  # of an ExceptionGroup
        pending.extend(inner for inner in (cause, *grouped) if inner)


def _address_text(error: BaseException) -> str:
    """Returns the URL that an error is about, or else a text that may hold it."""
    try:
        return str(error.request.url).lower()  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):  # httpx raises the second if the error has no request
        return f"{getattr(error, 'url', '')} {error}".lower()


def _http_status(error: BaseException) -> int | None:
    """Returns the HTTP error status, which each client library keeps in a place of its own."""
    response = getattr(error, "response", None)
    for holder, name in ((error, "status_code"), (error, "status"), (response, "status_code")):
        status = getattr(holder, name, None)
        if isinstance(status, int) and 400 <= status < 600:
            return status
    return None


def _is_lost_connection(error: BaseException) -> bool:
    if isinstance(error, BrokenPipeError):  # usually to a program that ran the model's code
        return False
    for error_type in type(error).__mro__:
        package = error_type.__module__.partition(".")[0]
        if error_type.__name__ in LOST_CONNECTION_ERRORS.get(package, ()):
            return True
    return False


def _was_in_network_code(error: BaseException) -> bool:
    thread_stack = getattr(error, "thread_stack", ())  # see threads.py
    for frame in [*traceback.extract_tb(error.__traceback__), *thread_stack]:
        end_of_path = Path(frame.filename).parts[-4:]
        if NETWORK_CODE.intersection(end_of_path):
            return True
    return False
