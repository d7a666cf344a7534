"""Runs an environment's synchronous functions off the event loop, where verifiers would let them block it."""

import asyncio
import contextvars
import inspect
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

# What fails in a thread, or is shared by the whole process. Graders catch their errors and score 0, so in a thread
# these would give wrong rewards in silence.
UNSAFE = re.compile(
    r"(?:import|from) signal\b|\bsignal\.(?:signal|alarm|setitimer)|\bsqlite3\b|\bmath_verify\b|\btimeout_decorator\b"
    r"|\bredirect_std(?:out|err)\b|\bsys\.std(?:in|out|err) *=|\bchdir\b|\brandom\.seed\b|(?<![\w.])exec\("
)

_pool = ThreadPoolExecutor(1024, "environment")  # threads are made only as needed


def unsafe_use(file: Path) -> str | None:
    """What in an environment's source rules threads out. If it has a folder of its own, all of that is read."""
    own_folder = file.name == "__init__.py" or file.stem == file.parent.name.replace("-", "_")
    for path in [*file.parent.glob("*.py"), *file.parent.glob("[!.]*/*.py")] if own_folder else [file]:
        if found := UNSAFE.search(path.read_text(errors="replace")):
            return found[0]
    return None


async def call(threaded: bool, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    bound = partial(_contained, function, *args, **keywords)
    if threaded and not inspect.iscoroutinefunction(function):
        try:
            result = await asyncio.get_running_loop().run_in_executor(_pool, contextvars.copy_context().run, bound)
        except Exception as error:
            if not ("thread" in str(error) and any(word in str(error) for word in ("signal", "SQLite"))):
                raise
            result = bound()  # a library that it calls needs the main thread
    else:
        result = bound()
    try:
        return await result if inspect.isawaitable(result) else result
    except SystemExit as error:
        raise RuntimeError(repr(error)) from error


def _contained(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    try:
        return function(*args, **keywords)
    except (StopIteration, SystemExit) as error:  # the first cannot pass through a future, and the second ends us
        raise RuntimeError(repr(error)) from error
