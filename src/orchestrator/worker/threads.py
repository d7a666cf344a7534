"""Calls an environment's reward functions and tools: in threads if that is safe, or else on the event loop.

verifiers calls a synchronous function on the event loop, where one that blocks holds up every other rollout.
"""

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
from typing import Any

Function = Callable[..., Any]

MAX_THREADS = 1024  # they are made only as needed
# This matches code that fails in a thread, or that changes what the whole process shares. Graders catch their errors
# and score 0, so in a thread such code would give wrong rewards in silence.
THREAD_UNSAFE_CODE = re.compile(
    r"(?:import|from) signal\b|\bsignal\.(?:signal|alarm|setitimer)|\bsqlite3\b|\bmath_verify\b|\btimeout_decorator\b"
    r"|\bredirect_std(?:out|err)\b|\bsys\.std(?:in|out|err) *=|\bchdir\b|\brandom\.seed\b|(?<![\w.])exec\("
)


def find_unsafe_code(sources: Iterable[str]) -> str | None:
    """Returns the first piece of an environment's source that rules threads out."""
    for source in sources:
        match = THREAD_UNSAFE_CODE.search(source)
        if match:
            return match[0]
    return None


class Caller:
    """Calls a function on the event loop, and turns the exceptions that would end more than its rollout into errors."""

    async def call(self, function: Function, arguments: dict[str, Any]) -> Any:
        result = await self._start(function, arguments)
        if not inspect.isawaitable(result):
            return result
        try:
            return await result
        except SystemExit as error:
            raise RuntimeError(repr(error)) from error
        except asyncio.CancelledError as error:
            if is_being_cancelled():
                raise
            raise RuntimeError("it awaited a task that was cancelled") from error

    async def _start(self, function: Function, arguments: dict[str, Any]) -> Any:
        """Returns what the function returns, which may still have to be awaited."""
        return _call_contained(function, arguments)


class ThreadedCaller(Caller):
    """Calls each synchronous function in a thread, so that several can block at once."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(MAX_THREADS, "environment")

    async def _start(self, function: Function, arguments: dict[str, Any]) -> Any:
        if inspect.iscoroutinefunction(function):
            return _call_contained(function, arguments)
        try:
            return await self._call_in_thread(function, arguments)
        except Exception as error:
            if not _needs_main_thread(error):
                raise
            return _call_contained(function, arguments)

    async def _call_in_thread(self, function: Function, arguments: dict[str, Any]) -> Any:
        """Returns the function's result. If the call is cancelled, as by a time limit, it ends the function too."""
        running_in: int | None = None  # the thread's id, while the function runs

        def run() -> Any:
            nonlocal running_in
            running_in = threading.get_ident()
            try:
                return _call_contained(function, arguments)
            finally:
                running_in = None

        context = contextvars.copy_context()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._pool, context.run, run)
        except asyncio.CancelledError as error:
            thread_id = running_in
            if thread_id is not None:
                _attach_stack(error, thread_id)
                if running_in is not None:  # it may have finished in the meantime
                    _interrupt(thread_id)
            raise


def is_being_cancelled() -> bool:
    """Returns whether a CancelledError is meant for this task, and has not just come from a task that it awaited."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _call_contained(function: Function, arguments: dict[str, Any]) -> Any:
    try:
        return function(**arguments)
    except (StopIteration, SystemExit) as error:  # the first cannot pass through a future, and the second ends us
        raise RuntimeError(repr(error)) from error


def _needs_main_thread(error: Exception) -> bool:
    """Returns whether a library that the function calls has refused to run in a thread."""
    text = str(error)
    return "thread" in text and ("signal" in text or "SQLite" in text)


def _attach_stack(error: BaseException, thread_id: int) -> None:
    """Notes where the thread is. `blame` reads from that whether it was waiting for the network."""
    stack = traceback.extract_stack(sys._current_frames()[thread_id])
    error.thread_stack = stack  # type: ignore[attr-defined]
    error.add_note("Its thread was at:\n" + "".join(stack.format()))


def _interrupt(thread_id: int) -> None:
    """Raises SystemExit in the thread. An endless loop there would otherwise slow the whole worker."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), ctypes.py_object(SystemExit))
