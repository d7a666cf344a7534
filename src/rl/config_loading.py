"""Loads a config that is to be trained with. The command line, the Python API and the page all refuse alike."""

from collections.abc import Callable, Sequence

from rl.printing import print_warning
from rl_core.config import Config
from rl_core.config.load import merge_sources
from rl_core.config.sources import ConfigSource
from rl_core.errors import InputError


def load_or_refuse(sources: Sequence[ConfigSource], warn: Callable[[str], None] = print_warning) -> Config:
    """Merges the sources, and passes each notice to `warn`. Raises InputError if training with them is impossible."""
    loaded = merge_sources(sources)
    if loaded.blockers:
        raise InputError("\n".join(loaded.blockers))
    for notice in loaded.notices:
        warn(notice)
    return loaded.config
