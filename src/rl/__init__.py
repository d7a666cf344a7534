"""Holds the command line, the launcher, jobs and the web page. The names in `__all__` are the Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl.api import evaluate, train
    from rl.jobs.run import Run
    from rl_core.errors import InputError, RunError
    from rl_envs._reward_funcs import RewardFuncsEnv
    from rl_envs._search import Corpus, SearchEnv

__all__ = ["Corpus", "InputError", "RewardFuncsEnv", "Run", "RunError", "SearchEnv", "evaluate", "train"]
_MODULE_BY_NAME = {
    "Corpus": "rl_envs._search",
    "InputError": "rl_core.errors",
    "RewardFuncsEnv": "rl_envs._reward_funcs",
    "Run": "rl.jobs.run",
    "RunError": "rl_core.errors",
    "SearchEnv": "rl_envs._search",
    "evaluate": "rl.api",
    "train": "rl.api",
}


def __getattr__(name: str) -> Any:
    """Imports a public name when it is first used, so that the command starts quickly."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'rl' has no attribute '{name}'")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)
