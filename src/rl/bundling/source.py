"""Writes a module that rebuilds some classes, functions and values, with all that they use and nothing else.

The script itself never runs again, so it needs no `if __name__ == "__main__"`.
"""

import ast
import builtins
import inspect
import linecache
import math
import re
import symtable
import sys
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from rl_core.errors import InputError

Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


class SourceWriter:
    def __init__(self) -> None:
        self.modules: set[str] = set()  # that it imports
        self.defined: list[str] = []
        self._lines: list[str] = []
        self._names: dict[str, Any] = {}
        self._later: list[tuple[str, Any, str]] = []  # what is used only when a function is called
        self._lazy_annotations = False

    def text(self) -> str:
        while self._later:
            self._bind(*self._later.pop())
        return "\n\n".join(["from __future__ import annotations"] * self._lazy_annotations + self._lines) + "\n"

    def expression(self, value: Any, where: str) -> str:
        """`where` says what uses it, for errors."""
        kind = type(value)
        if kind is float and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or kind in (bool, int, float, str, bytes, range):
            return repr(value)
        if kind in (list, tuple, set, frozenset):
            inner = f"[{', '.join(self.expression(each, where) for each in value)}]"
            return inner if kind is list else f"{kind.__name__}({inner})"
        if kind is dict:
            pairs = (f"{self.expression(key, where)}: {self.expression(each, where)}" for key, each in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, Path):
            return f"__import__('pathlib').Path({str(value.absolute())!r})"
        if kind is re.Pattern:
            return f"__import__('re').compile({value.pattern!r}, {int(value.flags)})"
        if (kind.__module__, kind.__name__) == ("rl_envs._search", "Corpus"):
            return f"{self.expression(kind, where)}({value.documents!r})"
        if callable(value) and _is_own(value):
            self._bind(value.__name__, value, where)
            return value.__name__
        if address := _address(value):
            self.modules.add(address[0])
            return f"__import__('pkgutil').resolve_name('{':'.join(address)}')"
        raise InputError(
            f"{where} is of type {kind.__name__}, which cannot be written as source. Use plain data, or build it "
            "inside your class or function, or in a module of its own."
        )

    def _bind(self, name: str, value: Any, where: str) -> None:
        if name in self._names:
            if self._names[name] is not value:
                raise InputError(
                    f'{where}: two different things are called "{name}". Run its cells again, or rename one.'
                )
            return
        self._names[name] = value
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            self._lines.append(f"import {value.__name__}" + f" as {name}" * (name != value.__name__))
        elif callable(value) and _is_own(value) and value.__name__ in (name, "<lambda>"):
            self._define(value)
        elif (address := _address(value)) and address[1].isidentifier():
            self.modules.add(address[0])
            self._lines.append(f"from {address[0]} import {address[1]}" + f" as {name}" * (name != address[1]))
        else:
            line = f"{name} = {self.expression(value, where)}"
            self._lines.append(line)

    def _define(self, value: Any) -> None:
        node, whole = _find_definition(value)
        code, scope = ast.unparse(node), _scope(value)
        self._lazy_annotations |= any(getattr(each, "module", "") == "__future__" for each in whole.body)
        for name, at_once in _used_names(symtable.symtable(code, "", "exec")):
            if (
                name in scope
                and scope[name] is not getattr(builtins, name, ...)
                and name != node.name
                and name[:2] != "__"
            ):
                need = name, scope[name], f'"{name}", which {node.name} uses,'
                self._bind(*need) if at_once else self._later.append(need)
        for inner in ast.walk(node):
            if isinstance(inner, ast.Import | ast.ImportFrom):
                self.modules |= (
                    {inner.module or ""} if isinstance(inner, ast.ImportFrom) else {it.name for it in inner.names}
                )
            elif (
                isinstance(inner, ast.Attribute)
                and (path := ast.unparse(inner)) in sys.modules
                and path.partition(".")[0] in scope
            ):
                self._lines.append(f"__import__({path!r})")  # as after `import a.b`
        self.defined.append(node.name)
        self._lines.append(code)


def _is_own(value: Any) -> bool:
    """Whether it is a class or function that no module could provide."""
    if not isinstance(inspect.unwrap(value), type | FunctionType):
        return False
    return value.__module__ == "__main__" or "<" in value.__qualname__ or value.__module__ not in sys.modules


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


def _functions(value: Any) -> list[FunctionType]:
    members = vars(value).values() if isinstance(value, type) else [value]
    inner = (inspect.unwrap(getattr(each, "__func__", None) or getattr(each, "fget", each)) for each in members)
    own = (each for each in inner if isinstance(each, FunctionType) and each.__module__ == value.__module__)
    return [each for each in own if linecache.getlines(each.__code__.co_filename)]


def _scope(value: Any) -> dict[str, Any]:
    scope = dict(vars(sys.modules.get(value.__module__, builtins)))
    for function in _functions(value):
        scope |= function.__globals__
    for function in _functions(value):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                scope[name] = cell.cell_contents
    return {base.__name__: base for base in getattr(value, "__bases__", ())} | scope


def _find_definition(value: Any) -> tuple[Definition, ast.Module]:
    """By the lines of its code. A class with none is the last of its name in the script, or in the notebook's cells."""
    codes, module = [each.__code__ for each in _functions(value)], sys.modules.get(value.__module__)
    places = [("".join(linecache.getlines(code.co_filename)), code.co_firstlineno) for code in codes]
    texts = [*getattr(module, "In", ()), "".join(linecache.getlines(getattr(module, "__file__", "")))]
    for text, line in places or [(text, 0) for text in reversed(texts)]:
        with suppress(SyntaxError):
            whole = ast.parse(text)
            for node in reversed([each for each in ast.walk(whole) if isinstance(each, Definition)]):
                first = min(each.lineno for each in [node, *node.decorator_list])
                if node.name == value.__name__ and (not line or first <= line <= (node.end_lineno or 0)):
                    return node, whole
    raise InputError(
        f"the source of {value.__qualname__} cannot be found. Write it with `def` or `class`, in a file or a notebook."
    )


def _used_names(table: symtable.SymbolTable, at_once: bool = True) -> Iterator[tuple[str, bool]]:
    """Global names, and whether each is needed as soon as the definition runs."""
    for symbol in table.get_symbols():
        if symbol.is_referenced() and (symbol.is_global() or table.get_type() == "class"):
            yield symbol.get_name(), at_once
    for inner in table.get_children():
        is_body = inner.get_type() == "function" and not inner.get_name().endswith(("comp", "genexpr"))
        yield from _used_names(inner, at_once and not is_body)
