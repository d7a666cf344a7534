"""Losses and advantages by name: built in, `file.py:function` or `module:function`, all through one door."""

import inspect
import sys
import tokenize
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, Self

from pydantic import ConfigDict, TypeAdapter, ValidationError

from rl_core.errors import InputError, suggest

PluginKind = Literal["loss", "advantage"]
Average = Literal["token", "rollout", "example", "constant"]
Need = Literal["ref_logprobs", "entropy"]
BUILT_IN = {
    "loss": ("trainer/losses/builtin.py", ("grpo", "dr_grpo", "dapo", "gspo", "cispo", "dppo")),
    "advantage": (
        "orchestrator/algorithm/advantages.py",
        ("grpo", "mean", "leave_one_out", "batch_std", "length_penalty"),
    ),
}


@dataclass(frozen=True)
class LossDeclaration:
    """What `@loss` says of a loss."""

    average: Average = "token"
    advantage: str = "grpo"
    needs: frozenset[Need] = frozenset()
    zero_on_flat: bool = False


def declared_by(function: Callable[..., Any]) -> LossDeclaration:
    return getattr(function.func if isinstance(function, partial) else function, "declared", LossDeclaration())


@dataclass(frozen=True)
class PluginSource:
    """Where a function is defined."""

    kind: PluginKind
    path: Path
    function: str
    package: str = ""  # for its relative imports

    @classmethod
    def find(cls, kind: PluginKind, name: str) -> Self:
        (file, names), (place, _, function) = BUILT_IN[kind], name.rpartition(":")
        if name in names:
            return cls(kind, Path(__file__).parents[1] / file, name)
        if not place or not function.isidentifier():
            cure = f'Name the function too, as in "{name}:my_{kind}".' if name.endswith(".py") else suggest(name, names)
            raise InputError(f'{kind} "{name}" is not built in, nor "file.py:function" or "module:function". {cure}')
        if place.endswith(".py") or "/" in place:
            if not (path := Path(place).expanduser().absolute()).is_file():
                raise InputError(f'{kind} "{name}": there is no file {path}.')
            return cls(kind, path, function)
        _search(Path.cwd())
        try:
            found = find_spec(place)
        except ImportError as error:
            raise InputError(f'{kind} "{name}": {error}.') from None
        if not (found and found.origin and found.origin.endswith(".py")):
            raise InputError(f'{kind} "{name}": no module "{place}" is installed, or in the working directory.')
        return cls(kind, Path(found.origin), function, found.parent or "")

    def read(self) -> str:
        try:
            with tokenize.open(self.path) as file:
                return file.read()
        except (OSError, SyntaxError, UnicodeError) as error:
            raise InputError(f"{self.kind}: cannot read {self.path} as Python source in UTF-8: {error}") from None

    def load(self, text: str) -> Callable[..., Any]:
        """Runs `text`, and not the file, so that what is recorded is what ran."""
        module = sys.modules[f"tercet_{self.kind}"] = ModuleType(f"tercet_{self.kind}")
        module.__file__, module.__package__ = str(self.path), self.package
        _search(self.path.parent)
        try:
            exec(compile(text, self.path, "exec"), vars(module))
        except Exception as error:
            raise InputError(f"{self.kind}: {self.path} does not load.\n{explain(error)}") from None
        if not callable(function := getattr(module, self.function, None)):
            known = [name for name, each in vars(module).items() if inspect.isfunction(each) and name[0] != "_"]
            cure = suggest(self.function, known) if known else "It defines none."
            raise InputError(f'{self.kind}: {self.path} has no function "{self.function}". {cure}')
        return function


def bind(kind: PluginKind, function: Callable[..., Any], args: dict[str, Any]) -> Callable[..., Any]:
    """The function with the config's args filled in, after checking them against its signature."""
    signature, title = inspect.signature(function), getattr(function, "__name__", kind)
    _, *keywords = signature.parameters.values() or [None]
    named = {each.name: each for each in keywords if each and each.kind is not each.VAR_KEYWORD}
    for name, value in args.items():
        if name not in named and len(named) == len(keywords):
            cure = suggest(name, named) if named else "It takes none."
            raise InputError(f'{kind}.args: {title} has no argument "{name}". {cure}')
        if name in named and (annotation := named[name].annotation) is not inspect.Parameter.empty:
            try:
                annotation = (
                    eval(annotation, inspect.unwrap(function).__globals__) if type(annotation) is str else annotation
                )
                TypeAdapter(list[annotation], config=ConfigDict(arbitrary_types_allowed=True)).validate_python(  # type: ignore[valid-type]
                    [value], strict=not isinstance(value, list)
                )
            except NameError:  # imported only for a type checker
                continue
            except ValidationError as error:
                raise InputError(f"{kind}.args.{name} = {value!r}: {error.errors()[0]['msg']}.") from None
    try:
        signature.bind(None, **args)
    except TypeError as error:
        first = "a LossBatch" if kind == "loss" else "the groups"
        raise InputError(f"{kind}.args: {title} is called with {first} and these args, but: {error}.") from None
    return partial(function, **args)


def split_at_commas(text: str) -> list[str]:
    """A list or a table keeps its own."""
    parts = [""]
    for char in text:
        if char == "," and sum(map(parts[-1].count, "[{")) <= sum(map(parts[-1].count, "]}")):
            parts.append("")
        else:
            parts[-1] += char
    return [part.strip() for part in parts if part.strip()]


def explain(error: BaseException) -> str:
    """The traceback, short of the frame that caught it."""
    below = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, below)).strip()


def _search(folder: Path) -> None:
    """Last, so that a user's trainer.py cannot shadow ours."""
    if str(folder) not in sys.path and not (folder / "__init__.py").exists():
        sys.path.append(str(folder))
