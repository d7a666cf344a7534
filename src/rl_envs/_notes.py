"""How a bundled environment tells the user something while it loads. The worker that loads it listens."""

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple


class Listener(NamedTuple):
    say: Callable[[str], None] = print
    warn: Callable[[str], None] = warnings.warn


LISTENER: ContextVar[Listener] = ContextVar("listener", default=Listener())  # noqa: B039
