"""Decides whose doing an error is, and tries again when it is a service's.

Only an outage is not the model's doing: a lost connection, a service's time-out, a 429 or a 5xx.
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
# By package and name, so that none has to be imported. Graders often define a TimeoutException of their own.
LOST_CONNECTIONS = {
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

Result = TypeVar("Result")


def describe(culprit: str, error: BaseException, in_reward: bool = False, reply: str = "") -> Failure:
    text = f"{culprit} raised {type(error).__name__}: {error}".splitlines()[0][:500]
    return Failure(text, "".join(traceback.format_exception(error)), blame(error, reply), in_reward)


def blame(error: BaseException, reply: str = "") -> Blame:
    """A host that the model's `reply` names was its own choice, so whatever that host does is the model's doing."""
    hosts = re.findall(r"://([\w.:-]*\w)", reply)
    if any(host.lower() in _address_text(each) for each in _with_causes(error) for host in hosts):
        return "model"
    for each in _with_causes(error):
        if (status := _http_status(each)) is not None:
            return blame_status(status)
        if _is_lost_connection(each):
            return "outage"
    return "outage" if isinstance(error, TimeoutError) and _waited_for_network(error) else "model"


def blame_status(status: int) -> Blame:
    if status in (401, 403):
        return "credentials"
    return "outage" if status in (408, 429) or status >= 500 else "model"


def blame_record(status: int | None, trace: str) -> Blame:
    """For an error of which verifiers v1 has kept only a status and the traceback's text."""
    if status:
        return blame_status(status)
    return "outage" if LOST_CONNECTION_LINE.search(trace) else "model"


async def retrying(call: Callable[[], Awaitable[Result]], reply: str = "") -> Result:
    """Repeats a call while it meets an outage, and raises the last error."""
    for pause in RETRY_PAUSES:
        try:
            return await call()
        except Exception as error:
            if blame(error, reply) != "outage":
                raise
        await asyncio.sleep(pause)
    return await call()


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    """Libraries wrap errors. verifiers' judge, for one, turns each into a RuntimeError."""
    waiting, seen = [error], set()
    while waiting:
        each = waiting.pop()
        if id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting += filter(None, [each.__cause__ or each.__context__, *getattr(each, "exceptions", ())])


def _address_text(error: BaseException) -> str:
    try:
        return str(error.request.url).lower()  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):
        return f"{getattr(error, 'url', '')} {error}".lower()


def _http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    for holder, name in ((error, "status_code"), (error, "status"), (response, "status_code")):
        status = getattr(holder, name, None)
        if isinstance(status, int) and 400 <= status < 600:
            return status
    return None


def _is_lost_connection(error: BaseException) -> bool:
    if isinstance(error, BrokenPipeError):  # usually to a program that ran the model's code
        return False
    return any(
        kind.__name__ in LOST_CONNECTIONS.get(kind.__module__.partition(".")[0], ()) for kind in type(error).__mro__
    )


def _waited_for_network(error: BaseException) -> bool:
    """A plain time-out may be a slow service, or the model's endless loop. The stack shows which."""
    for each in _with_causes(error):
        frames = [*traceback.extract_tb(each.__traceback__), *getattr(each, "thread_stack", ())]
        if any(NETWORK_CODE.intersection(Path(frame.filename).parts[-4:]) for frame in frames):
            return True
    return False
