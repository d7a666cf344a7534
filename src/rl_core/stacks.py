"""This module makes a process print, on SIGUSR1, where every thread and every asyncio task is waiting."""

import asyncio
import faulthandler
import signal
import sys
import traceback
from typing import Any

MAX_STACKS = 50


def print_stacks_on_request() -> None:
    """Installs the handlers. That of the threads works even if the event loop is blocked."""
    faulthandler.unregister(signal.SIGUSR1)
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, _print_tasks)
    faulthandler.register(signal.SIGUSR1, chain=True)


def _print_tasks() -> None:
    distinct_stacks = {_format_stack(task.get_coro()) for task in asyncio.all_tasks()}
    for stack in sorted(distinct_stacks)[:MAX_STACKS]:
        print(f"Task (most recent call last):\n{stack}", file=sys.stderr, flush=True)


def _format_stack(coroutine: Any) -> str:
    """Follows the chain of awaits, since `Task.print_stack` would show only the outermost frame."""
    frames = []
    while getattr(coroutine, "cr_frame", None):
        frame = coroutine.cr_frame
        frames.append((frame, frame.f_lineno))
        coroutine = coroutine.cr_await
    return "".join(traceback.StackSummary.extract(frames).format())
