"""Runs an environment's synchronous functions off the event loop, where verifiers would let them block it."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

_pool = ThreadPoolExecutor(1024, "environment")  # threads are made only as needed


async def call(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    bound = partial(function, *args, **keywords)
    if inspect.iscoroutinefunction(function):
        return await bound()
    try:
        result = await asyncio.get_running_loop().run_in_executor(_pool, contextvars.copy_context().run, bound)
    except Exception as error:
        # Time limits by signal.alarm, as in math-verify, and SQLite's connections work only on the main thread.
        if not ("thread" in str(error) and any(word in str(error) for word in ("signal", "SQLite"))):
            raise
        result = bound()
    return await result if inspect.isawaitable(result) else result
