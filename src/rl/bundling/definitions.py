"""Finds the statement that defined a class or a function, also in a notebook, and the names that it uses."""

import ast
import builtins
import inspect
import linecache
import symtable
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from rl_core.errors import InputError

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = ast.ClassDef | Function


def functions_of(value: type | FunctionType) -> list[FunctionType]:
    """Itself, or a class's own methods. Only those that have source."""
    found: list[Any] = [value]
    if isinstance(value, type):
        members = (getattr(each, "__func__", None) or getattr(each, "fget", each) for each in vars(value).values())
        methods = (inspect.unwrap(each) for each in members if callable(each))
        found = [each for each in methods if isinstance(each, FunctionType) and each.__module__ == value.__module__]
    return [each for each in found if linecache.getlines(each.__code__.co_filename)]


def globals_of(value: type | FunctionType) -> dict[str, Any]:
    own = [each.__globals__ for each in functions_of(value)] or [vars(sys.modules.get(value.__module__, builtins))]
    return {base.__name__: base for base in getattr(value, "__bases__", ())} | own[0]


def closure_of(value: type | FunctionType) -> dict[str, Any]:
    found = {}
    for function in functions_of(value):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                found[name] = cell.cell_contents
    return found


def texts_of(module: ModuleType | None) -> list[str]:
    """A script, or a notebook's cells in the order in which they ran."""
    return [*getattr(module, "In", ()), "".join(linecache.getlines(getattr(module, "__file__", "")))]


def find_definition(value: type | FunctionType) -> tuple[Definition, ast.Module]:
    """By the lines of its code. A class with none is the last of its name."""
    name, codes = (
        value.__name__ if isinstance(value, type) else value.__code__.co_name,
        [each.__code__ for each in functions_of(value)],
    )
    places = [("".join(linecache.getlines(code.co_filename)), code.co_firstlineno) for code in codes]
    for text, line in places or [(text, 0) for text in reversed(texts_of(sys.modules.get(value.__module__)))]:
        with suppress(SyntaxError):
            whole = ast.parse(text)
            for node in reversed([each for each in ast.walk(whole) if isinstance(each, Definition)]):
                if node.name == name and (not line or spans(node, line)):
                    return node, whole
    raise InputError(
        f"the source of {value.__qualname__} cannot be found. Write it with `def` or `class`, in a file or a notebook."
    )


def spans(node: Definition, line: int) -> bool:
    return min(each.lineno for each in [node, *node.decorator_list]) <= line <= (node.end_lineno or 0)


def used_names(table: symtable.SymbolTable, at_once: bool = True) -> Iterator[tuple[str, bool]]:
    """Global names, and whether each is needed as soon as the definition runs."""
    for symbol in table.get_symbols():
        if symbol.is_declared_global() or (
            symbol.is_referenced() and (symbol.is_global() or table.get_type() == "class")
        ):
            yield symbol.get_name(), at_once
    for inner in table.get_children():
        is_body = inner.get_type() == "function" and not inner.get_name().endswith(("comp", "genexpr", "_make"))
        yield from used_names(inner, at_once and not is_body)
