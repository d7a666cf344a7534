"""This module finds and loads a loss, an advantage or an optimizer by its name.

That is a built-in name, `file.py:function` or `module:function`.
Built-in functions are loaded from their source file just as a user's are.
"""

import inspect
import sys
import tokenize
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, Self

from pydantic import ConfigDict, TypeAdapter, ValidationError

from rl_core.errors import InputError, suggest

PluginKind = Literal["loss", "advantage", "optimizer"]

CLIPPED_LOSSES = ("grpo", "dr_grpo", "dapo", "gspo", "cispo", "dppo")
ALGORITHMS = ("ipo", "sapo", "top_entropy", "adaptive_kl", "echo", "opd", "opsd", "sft", "judge")
GROUP_ADVANTAGES = ("grpo", "max_rl", "mean", "leave_one_out", "batch_std", "length_penalty", "discounted")
# The file of each built-in function, relative to the folder that holds Tercet's packages.
BUILT_IN: dict[PluginKind, dict[str, str]] = {
    "loss": dict.fromkeys(CLIPPED_LOSSES, "trainer/losses/builtin.py")
    | {name: f"trainer/algorithms/{name}.py" for name in ALGORITHMS},
    "advantage": dict.fromkeys((*GROUP_ADVANTAGES, "none"), "orchestrator/algorithm/advantages.py"),
    "optimizer": dict.fromkeys(("adamw", "sgd", "muon"), "trainer/optimizers/builtin.py"),
}


@dataclass(frozen=True)
class PluginSource:
    """A plugin's source says in which file a function is defined, and can load the function from there."""

    kind: PluginKind
    path: Path
    function: str
    package: str = ""  # for its relative imports

    @classmethod
    def find(cls, kind: PluginKind, name: str) -> Self:
        built_in = BUILT_IN[kind]
        if name in built_in:
            return cls(kind, Path(__file__).parents[1] / built_in[name], name)

        location, _, function = name.rpartition(":")
        if not location or not function.isidentifier():
            if name.endswith(".py"):
                hint = f'Name the function too, as in "{name}:my_{kind}".'
            else:
                hint = suggest(name, built_in)
            raise InputError(f'{kind} "{name}" is not built in, nor "file.py:function" or "module:function". {hint}')

        if location.endswith(".py") or "/" in location:
            path = Path(location).expanduser().absolute()
            if not path.is_file():
                raise InputError(f'{kind} "{name}": there is no file {path}.')
            return cls(kind, path, function)

        _add_to_import_path(Path.cwd())
        try:
            spec = find_spec(location)
        except ImportError as error:
            raise InputError(f'{kind} "{name}": {error}.') from None
        if not spec or not spec.origin or not spec.origin.endswith(".py"):
            raise InputError(f'{kind} "{name}": no module "{location}" is installed, or in the working directory.')
        return cls(kind, Path(spec.origin), function, spec.parent or "")

    def read(self) -> str:
        try:
            with tokenize.open(self.path) as file:
                return file.read()
        except (OSError, SyntaxError, UnicodeError) as error:
            raise InputError(f"{self.kind}: cannot read {self.path} as Python source in UTF-8: {error}") from None

    def load(self, text: str) -> Callable[..., Any]:
        """Returns the function. It runs `text`, and not the file, so that what the run records is what ran."""
        module = ModuleType(f"tercet_{self.kind}")
        module.__file__ = str(self.path)
        module.__package__ = self.package
        sys.modules[module.__name__] = module
        _add_to_import_path(self.path.parent)
        try:
            exec(compile(text, self.path, "exec"), vars(module))
        except Exception as error:
            raise InputError(f"{self.kind}: {self.path} does not load.\n{explain(error)}") from None

        function = getattr(module, self.function, None)
        if not callable(function):
            known = _public_functions(module)
            hint = suggest(self.function, known) if known else "It defines none."
            raise InputError(f'{self.kind}: {self.path} has no function "{self.function}". {hint}')
        return function


def bind(
    kind: PluginKind, function: Callable[..., Any], args: dict[str, Any], inputs: Sequence[str]
) -> Callable[..., Any]:
    """Returns the function with the config's args filled in, after checking them against its signature.

    `inputs` names what Tercet itself will pass first. It also fills an advantage's parameter named `state`.
    """
    signature = inspect.signature(function)
    function_name = getattr(function, "__name__", kind)
    parameters = list(signature.parameters.values())[len(inputs) :]
    named = {parameter.name: parameter for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD}
    takes_any_keyword = len(named) < len(parameters)

    for name, value in args.items():
        if name in named:
            _check_type(kind, function, named[name], value)
        elif not takes_any_keyword:
            raise InputError(f'{kind}.args: {function_name} has no argument "{name}". {suggest(name, named)}')
    takes_state = inputs == ("groups",) and "state" in named
    state: dict[str, Any] = {"state": {}} if takes_state else {}
    try:
        signature.bind(*inputs, **(state | args))
    except TypeError as error:
        given = ", ".join(inputs)
        raise InputError(f"{kind}.args: {function_name} is called with {given} and these args, but: {error}.") from None
    return partial(function, **args)


def _check_type(kind: PluginKind, function: Callable[..., Any], parameter: inspect.Parameter, value: Any) -> None:
    annotation = parameter.annotation
    if annotation is inspect.Parameter.empty:
        return
    try:
        if type(annotation) is str:  # as `from __future__ import annotations` leaves it
            annotation = eval(annotation, inspect.unwrap(function).__globals__)
        # pydantic refuses a config for a type that has its own, such as a dataclass, but takes one for a list of it.
        adapter = TypeAdapter(list[annotation], config=ConfigDict(arbitrary_types_allowed=True))  # type: ignore[valid-type]
        # TOML has no tuple or set, so a list may stand for one.
        adapter.validate_python([value], strict=not isinstance(value, list))
    except NameError:  # the type is imported only for a type checker
        return
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise InputError(f"{kind}.args.{parameter.name} = {value!r}: {reason}.") from None


def split_at_commas(text: str) -> list[str]:
    """Splits text such as "a,b=[1,2]" at the commas that are outside of any list or table."""
    parts = [""]
    open_brackets = 0
    for character in text:
        if character == "," and open_brackets <= 0:
            parts.append("")
            open_brackets = 0
            continue
        parts[-1] += character
        if character in "[{":
            open_brackets += 1
        elif character in "]}":
            open_brackets -= 1
    return [part.strip() for part in parts if part.strip()]


def explain(error: BaseException) -> str:
    """Returns the error's traceback without the frame that caught it, which is Tercet's and not the user's."""
    user_frames = error.__traceback__.tb_next if error.__traceback__ else None
    return "".join(traceback.format_exception(type(error), error, user_frames)).strip()


def _public_functions(module: ModuleType) -> list[str]:
    return [name for name, value in vars(module).items() if inspect.isfunction(value) and not name.startswith("_")]


def _add_to_import_path(folder: Path) -> None:
    """Puts the folder last, so that a user's trainer.py cannot shadow ours."""
    is_package = (folder / "__init__.py").exists()
    if str(folder) not in sys.path and not is_package:
        sys.path.append(str(folder))
