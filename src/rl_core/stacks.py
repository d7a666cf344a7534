"""On SIGUSR1, prints where every thread and every asyncio task is waiting."""

import asyncio
import faulthandler
import signal
import sys
import traceback
from typing import Any

MAX_STACKS = 50


def print_stacks_on_request() -> None:
    """The threads are printed even if the event loop is blocked."""
    faulthandler.unregister(signal.SIGUSR1)
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, _print_tasks)
    faulthandler.register(signal.SIGUSR1, chain=True)


def _print_tasks() -> None:
    for stack in sorted({_stack(task.get_coro()) for task in asyncio.all_tasks()})[:MAX_STACKS]:
        print(f"Task (most recent call last):\n{stack}", file=sys.stderr, flush=True)


def _stack(coroutine: Any) -> str:
    """Task.print_stack would show only the outermost frame."""
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        coroutine = coroutine.cr_await
    return "".join(traceback.StackSummary.extract(frames).format())
