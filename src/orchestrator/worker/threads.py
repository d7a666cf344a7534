"""Runs an environment's synchronous functions off the event loop, where verifiers would let them block it."""

import asyncio
import contextvars
import ctypes
import inspect
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

# What fails in a thread, or is shared by the whole process. Graders catch their errors and score 0, so in a thread
# these would give wrong rewards in silence.
UNSAFE = re.compile(
    r"(?:import|from) signal\b|\bsignal\.(?:signal|alarm|setitimer)|\bsqlite3\b|\bmath_verify\b|\btimeout_decorator\b"
    r"|\bredirect_std(?:out|err)\b|\bsys\.std(?:in|out|err) *=|\bchdir\b|\brandom\.seed\b|(?<![\w.])exec\("
)

_pool = ThreadPoolExecutor(1024, "environment")  # threads are made only as needed


def unsafe_use(sources: Iterable[str]) -> str | None:
    """Returns what in an environment's source rules threads out."""
    return next((found[0] for found in map(UNSAFE.search, sources) if found), None)


async def call(threaded: bool, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    bound = partial(_contained, function, *args, **keywords)
    if threaded and not inspect.iscoroutinefunction(function):
        try:
            result = await _in_thread(bound)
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
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("it awaited a task that was cancelled") from error


async def _in_thread(function: Callable[[], Any]) -> Any:
    """A call that is given up tells where its thread was. An endless loop there is ended, since it would slow all."""
    running: list[int] = []

    def run() -> Any:
        running.append(threading.get_ident())
        try:
            return function()
        finally:
            running.clear()

    try:
        return await asyncio.get_running_loop().run_in_executor(_pool, contextvars.copy_context().run, run)
    except asyncio.CancelledError as error:
        for thread in running[:]:
            stack = traceback.extract_stack(sys._current_frames()[thread])
            error.thread_stack = stack  # type: ignore[attr-defined]
            error.add_note("Its thread was at:\n" + "".join(stack.format()))
            if running:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))
        raise


def _contained(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    try:
        return function(*args, **keywords)
    except (StopIteration, SystemExit) as error:  # the first cannot pass through a future, and the second ends us
        raise RuntimeError(repr(error)) from error
