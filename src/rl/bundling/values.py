"""Says how another process can get a value again: by importing it, by calling its constructor, or from a variable."""

import enum
import functools
import logging
import re
import sys
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from rl_core.secrets import REFERENCE, by_name

PUBLIC_MODULES = ("rl", "trainer.losses")  # a stored bundle must still load after Tercet's private modules have moved
TERCET_PACKAGES = ("rl", "rl_core", "rl_envs", "trainer")


class ImportPath(NamedTuple):
    module: str
    name: str  # within the module. It may have dots


class ConstructorCall(NamedTuple):
    function: Any
    args: list[Any]
    keywords: dict[str, Any]


def import_path(value: Any) -> ImportPath | None:
    """Returns where the value can be imported from, or None if it cannot be."""
    name = getattr(value, "__qualname__", None) or getattr(value, "_name", None)  # typing's objects have only _name
    # A built-in method, such as `random.random`, knows its module only through its object.
    module_name = getattr(value, "__module__", None) or type(getattr(value, "__self__", None)).__module__
    if not isinstance(name, str) or module_name == "__main__" or not sys.modules.get(module_name):
        return None

    _, _, last_name = name.rpartition(".")  # `random.choice` calls itself Random.choice
    for candidate in (name, last_name):
        if _resolves_to(value, ImportPath(module_name, candidate)):
            return _public_path(value, ImportPath(module_name, candidate))
    return None


def _public_path(value: Any, path: ImportPath) -> ImportPath:
    """Returns the path that the docs give for one of Tercet's own names. Any other path stays as it is."""
    package, _, _ = path.module.partition(".")
    if package in TERCET_PACKAGES:
        for module in PUBLIC_MODULES:
            if _resolves_to(value, ImportPath(module, path.name)):
                return ImportPath(module, path.name)
    return path


def _resolves_to(value: Any, path: ImportPath) -> bool:
    with suppress(AttributeError, KeyError):
        return attrgetter(path.name)(sys.modules[path.module]) is value
    return False


def constructor_call(value: Any) -> ConstructorCall | None:
    """Returns a call that makes an equal value, for the few types that scripts commonly keep in globals."""
    kind = type(value)
    if isinstance(value, Path):
        return ConstructorCall(Path, [str(value.absolute())], {})
    if kind is re.Pattern:
        return ConstructorCall(re.compile, [value.pattern, int(value.flags)], {})
    if isinstance(value, enum.Enum):
        return ConstructorCall(kind, [value.value], {})
    if isinstance(value, logging.Logger):
        return ConstructorCall(logging.getLogger, [value.name], {})
    if kind is functools.partial:
        return ConstructorCall(kind, [value.func, *value.args], value.keywords)
    if kind.__module__ == "numpy" and getattr(value, "ndim", 1) == 0:
        return ConstructorCall(kind, [value.item()], {})
    if import_path(kind) == ImportPath("rl", "Corpus"):  # by name, since importing it would import verifiers
        return ConstructorCall(kind, [value.documents], {})
    return None


def secret_variable(text: str) -> str | None:
    """Returns the name of the secret variable whose value this text is, if there is one."""
    reference = REFERENCE.fullmatch(by_name(text))
    return reference[1] if reference else None
