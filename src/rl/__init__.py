"""The front door: the command line, the launcher, jobs, the web page, and these names for Python."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl.api import evaluate, train
    from rl.jobs.run import Run
    from rl_core.errors import InputError, RunError
    from rl_envs._search import Corpus, SearchEnv

__all__ = ["Corpus", "InputError", "Run", "RunError", "SearchEnv", "evaluate", "train"]
_HOMES = {
    "rl.api": ("evaluate", "train"),
    "rl.jobs.run": ("Run",),
    "rl_core.errors": ("InputError", "RunError"),
    "rl_envs._search": ("Corpus", "SearchEnv"),
}


def __getattr__(name: str) -> Any:
    """Late, so that the command starts quickly."""
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'rl' has no attribute '{name}'")
