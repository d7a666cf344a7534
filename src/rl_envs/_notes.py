"""A bundled environment tells the user things through `LISTENER`, which the worker that loads it has set."""

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple


class Listener(NamedTuple):
    """A listener passes on a line of information (`say`) or a warning (`warn`)."""

    say: Callable[[str], None] = print
    warn: Callable[[str], None] = warnings.warn


LISTENER: ContextVar[Listener] = ContextVar("listener", default=Listener())  # noqa: B039
