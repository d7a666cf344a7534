"""Writes a module that rebuilds some classes, functions and values, with all that they use and nothing else.

The script itself never runs again, so it needs no `if __name__ == "__main__"`. Code goes as source, and all else as the
value that it has now: globals, defaults, closures and attributes.
"""

import ast
import builtins
import enum
import functools
import inspect
import logging
import math
import os
import re
import symtable
import sys
import warnings
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from rl.bundling import definitions
from rl.bundling.modules import local_home, with_imports
from rl_core.errors import InputError
from rl_core.secrets import REFERENCE, by_name

PLAIN = (type(None), bool, int, float, str, bytes, range)


class SourceWriter:
    def __init__(self) -> None:
        self.modules: set[str] = set()  # that it imports
        self.defined: list[str] = []
        self._lines: list[str] = []
        self._globals: dict[str, Any] = {}
        self._written: dict[
            int, tuple[Any, str]
        ] = {}  # by id: an object, and its name; empty while it is being written
        self._later: list[tuple[str, Any, str]] = []  # globals that are used only when a function is called
        self._lazy_annotations = False

    def text(self) -> str:
        while self._later:
            self._bind(*self._later.pop())
        self._refuse_changed_modules()
        return "\n\n".join(["from __future__ import annotations"] * self._lazy_annotations + self._lines) + "\n"

    def expression(self, value: Any, where: str) -> str:
        """`where` says what uses it, for errors."""
        kind, inner = type(value), functools.partial(self.expression, where=where)
        if id(value) in self._written:
            if not (name := self._written[id(value)][1]):
                raise InputError(f"{where} refers back to its user. Define both at the top level.")
            return name
        if kind is float and not math.isfinite(value):
            return f"float('{value}')"
        if kind is str and (variable := _secret_variable(value)):
            return f"__import__('os').environ[{variable!r}]"
        if kind in PLAIN:
            return repr(value)
        if kind in (list, tuple, set, frozenset):
            items = f"[{', '.join(map(inner, value))}]"
            return items if kind is list else f"{kind.__name__}({items})"
        if kind is dict:
            return f"{{{', '.join(f'{inner(key)}: {inner(each)}' for key, each in value.items())}}}"
        if call := _constructor(value):
            return f"{inner(call[0])}(*{inner(call[1])}, **{inner(call[2])})"
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return f"__import__('importlib').import_module({value.__name__!r})"
        if address := _address(value):
            self.modules.add(address[0])
            return f"__import__('pkgutil').resolve_name('{':'.join(address)}')"
        if callable(value) and isinstance(inspect.unwrap(value), type | FunctionType) and not inspect.ismethod(value):
            return self._define(value)
        raise InputError(
            f"{where} is of type {kind.__name__}, which cannot be written as source. Use plain data, or build it "
            "inside your class or function, or in a module of its own."
        )

    def _bind(self, name: str, value: Any, where: str) -> None:
        if name in self._globals:
            if self._globals[name] is not value:
                raise InputError(f'two different things are called "{name}". Rename one, or run their cells again.')
            return
        self._globals[name] = value
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            self._lines.append(f"import {value.__name__}" + f" as {name}" * (name != value.__name__))
        elif (address := _address(value)) and address[1].isidentifier():
            self.modules.add(address[0])
            self._lines.append(f"from {address[0]} import {address[1]}" + f" as {name}" * (name != address[1]))
        elif (written := self.expression(value, where)) != name:
            self._lines.append(f"{name} = {written}")
            if type(value) in (list, dict, set):  # another name for it must not get a copy
                self._written.setdefault(id(value), (value, name))
            elif type(value) is str and written == repr(value) and name.upper().endswith(("KEY", "SECRET", "PASSWORD")):
                warnings.warn(
                    f"{name} is written into the run folder. Keep a secret in a variable instead.", stacklevel=1
                )

    def _define(self, value: Any) -> str:
        """A library's decorators run again. What the user's own did is in the closure and the attributes."""
        by_library = hasattr(value, "__wrapped__") and not isinstance(value, type) and not _is_users(value)
        plain = inspect.unwrap(value) if by_library else value
        (node, whole), scope = definitions.find_definition(plain), definitions.globals_of(plain)
        closure = {name: each for name, each in definitions.closure_of(plain).items() if each is not value}
        is_global = scope.get(node.name) is value and not closure and "<locals>" not in plain.__qualname__
        if by_library and not (node.decorator_list and (is_global or "<locals>" in plain.__qualname__)):
            raise InputError(
                f"{node.name} is wrapped by a library. Apply that with @, outside any decorator of your own."
            )
        name = node.name if is_global else f"_{node.name}_{len(self._written)}"
        self._written[id(value)] = value, ""
        self._freeze(node, plain, scope)
        if not (by_library or isinstance(value, type)):
            node.decorator_list = []
        code = ast.unparse(node)
        if not is_global:
            values = ", ".join(
                self.expression(each, f'"{key}", which {node.name} uses,') for key, each in closure.items()
            )
            maker = ast.parse(f"def _make({', '.join(closure)}): return {node.name}").body[0]
            maker.body.insert(0, node)  # type: ignore[attr-defined]
            code = f"{ast.unparse(maker)}\n{name} = _make({values})"
        self._lazy_annotations |= any(getattr(each, "module", "") == "__future__" for each in whole.body)
        self._note_imports(node, scope)
        for used, at_once in definitions.used_names(symtable.symtable(code, "", "exec")):
            if used in scope and scope[used] is not getattr(builtins, used, ...) and used != name and used[:2] != "__":
                need = used, scope[used], f'"{used}", which {node.name} uses,'
                self._bind(*need) if at_once else self._later.append(need)
        self._lines.append(code)
        self._written[id(value)] = value, name
        self.defined.append(node.name)
        self._lines += [] if by_library else self._attributes(value, name)
        return name

    def _freeze(self, node: definitions.Definition, value: Any, scope: dict[str, Any]) -> None:
        """Defaults and `__file__` would come out otherwise, were they evaluated again."""
        for function in definitions.functions_of(value):
            code = function.__code__
            for each in ast.walk(node):
                if (
                    isinstance(each, definitions.Function)
                    and each.name == code.co_name
                    and definitions.spans(each, code.co_firstlineno)
                ):
                    keywords = [(function.__kwdefaults__ or {}).get(argument.arg) for argument in each.args.kwonlyargs]
                    pairs: Any = (each.args.defaults, function.__defaults__ or ()), (each.args.kw_defaults, keywords)
                    for written, values in pairs:
                        for at, (old, default) in enumerate(zip(written, values, strict=False)):
                            with suppress(*[InputError] * isinstance(old, ast.Call)):  # such as a new parser
                                text = self.expression(default, f"a default of {each.name}")
                                written[at] = old and ast.parse(text, mode="eval").body
        for each in ast.walk(node):
            if isinstance(each, ast.Name) and each.id == "__file__" and "__file__" in scope:
                each.id = repr(os.path.abspath(scope["__file__"]))

    def _attributes(self, value: Any, name: str) -> list[str]:
        if isinstance(value, FunctionType):
            found = {key: each for key, each in vars(value).items() if key != "__wrapped__"}
            found |= {"__name__": value.__name__} if value.__name__ != value.__code__.co_name else {}
            found |= {key: getattr(value, key) for key in ("__wrapped__", "__doc__") if hasattr(value, "__wrapped__")}
        else:
            found = {
                key: each
                for key, each in vars(value).items()
                if key[0] != "_" and type(each) in (*PLAIN, list, dict, tuple)
            }
        lines = []
        for key, each in found.items():
            with suppress(*[InputError] * isinstance(value, type)):  # its class statement has made it
                lines.append(f"{name}.{key} = {self.expression(each, f'{name}.{key}')}")
        return lines

    def _note_imports(self, node: ast.AST, scope: dict[str, Any]) -> None:
        for each in ast.walk(node):
            if isinstance(each, ast.Import | ast.ImportFrom):
                self.modules |= (
                    {each.module or ""} if isinstance(each, ast.ImportFrom) else {it.name for it in each.names}
                )
            elif (
                isinstance(each, ast.Attribute)
                and (path := ast.unparse(each)) in sys.modules
                and path.split(".")[0] in scope
            ):
                self._lines.append(f"__import__({path!r})")  # as after `import a.b`

    def _refuse_changed_modules(self) -> None:
        """A module goes as its file, so `settings.MODE = "strict"` in the script would be lost."""
        main, copied = sys.modules["__main__"], with_imports(self.modules)
        for text in definitions.texts_of(main) if copied else ():
            with suppress(SyntaxError):
                for each in ast.walk(ast.parse(text)):
                    if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store):
                        module = vars(main).get(ast.unparse(each.value))
                        if isinstance(module, ModuleType) and local_home(module.__name__) in copied:
                            raise InputError(
                                f"{ast.unparse(each)} is set in your script, but the run would import the module anew. "
                                "Set it in the module's file, or pass it in env_args."
                            )


def _is_users(function: Any) -> bool:
    home = function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else ""
    return home == "__main__" or bool(local_home(home))


def _secret_variable(text: str) -> str | None:
    reference = REFERENCE.fullmatch(by_name(text))
    return reference[1] if reference else None


def _constructor(value: Any) -> tuple[Any, list[Any], dict[str, Any]] | None:
    """A call that makes it again."""
    kind = type(value)
    if isinstance(value, Path):
        return Path, [str(value.absolute())], {}
    if kind is re.Pattern:
        return re.compile, [value.pattern, int(value.flags)], {}
    if isinstance(value, enum.Enum):
        return kind, [value.value], {}
    if isinstance(value, logging.Logger):
        return logging.getLogger, [value.name], {}
    if kind is functools.partial:
        return kind, [value.func, *value.args], value.keywords
    if kind.__module__ == "numpy" and getattr(value, "ndim", 1) == 0:
        return kind, [value.item()], {}
    if (kind.__module__, kind.__name__) == ("rl_envs._search", "Corpus"):
        return kind, [value.documents], {}
    return None


def _address(value: Any) -> tuple[str, str] | None:
    """The module and the name under which it can be imported."""
    name = getattr(value, "__qualname__", None) or getattr(value, "_name", None)
    owner = getattr(value, "__module__", None) or type(getattr(value, "__self__", None)).__module__
    found = sys.modules.get(owner) if isinstance(name, str) and owner != "__main__" else None
    for path in (str(name), str(name).rpartition(".")[2]):
        with suppress(AttributeError):
            if found and attrgetter(path)(found) is value:
                return owner, path
    return None
