"""Finds the statement that defined a class or a function, also in a notebook, and the names that it uses."""

import ast
import builtins
import inspect
import linecache
import symtable
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from rl_core.errors import InputError

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
DefinitionNode = ast.ClassDef | FunctionNode

LAMBDA_NAME = "_lambda"
FACTORY_NAME = "_make"  # of the function that a bundle wraps around a definition, to give it its closure


def functions_of(value: type | FunctionType) -> list[FunctionType]:
    """Returns the function itself, or the methods that a class defines. It leaves out any that has no source."""
    functions = _methods_of(value) if isinstance(value, type) else [value]
    return [function for function in functions if linecache.getlines(function.__code__.co_filename)]


def _methods_of(cls: type) -> list[FunctionType]:
    methods = []
    for member in vars(cls).values():
        # A classmethod and a staticmethod keep their function in __func__, and a property in fget.
        function = getattr(member, "__func__", None) or getattr(member, "fget", member)
        if not callable(function):
            continue
        function = inspect.unwrap(function)
        if isinstance(function, FunctionType) and function.__module__ == cls.__module__:
            methods.append(function)
    return methods


def globals_of(value: type | FunctionType) -> dict[str, Any]:
    """Returns the global names that the definition can see. A class also sees its bases, which may be local."""
    functions = functions_of(value)
    module = sys.modules.get(value.__module__, builtins)
    namespace = functions[0].__globals__ if functions else vars(module)
    bases = {base.__name__: base for base in getattr(value, "__bases__", ())}
    return bases | namespace


def closure_of(value: type | FunctionType) -> dict[str, Any]:
    """Returns the variables of enclosing functions that the definition uses."""
    variables = {}
    for function in functions_of(value):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                variables[name] = cell.cell_contents
    return variables


def texts_of(module: ModuleType | None) -> list[str]:
    """Returns the text of a script, or a notebook's cells in the order in which they ran."""
    cells = getattr(module, "In", ())
    return [*cells, _text_of_file(getattr(module, "__file__", ""))]


def find_definition(value: type | FunctionType) -> tuple[DefinitionNode, ast.Module]:
    """Returns the `def` or `class` statement, and the file or the cell that holds it.

    It is found by the lines of its code. A class that has no methods is taken to be the last one of its name.
    """
    name = value.__name__ if isinstance(value, type) else defined_name(value.__code__)
    for text, line in _places_to_search(value):
        try:
            module_tree = ast.parse(text)
        except SyntaxError:
            continue
        if isinstance(value, FunctionType) and name == LAMBDA_NAME:
            lambda_node = _find_lambda(module_tree, value.__code__)
            if lambda_node:
                return _as_def(lambda_node), module_tree
        nodes = [node for node in ast.walk(module_tree) if isinstance(node, DefinitionNode)]
        for node in reversed(nodes):
            if node.name == name and (line is None or spans(node, line)):
                return node, module_tree
    raise InputError(f"the source of {value.__qualname__} cannot be found. Write it in a file or a notebook.")


def defined_name(code: CodeType) -> str:
    """Returns the name that the function's `def` has in a bundle."""
    return LAMBDA_NAME if code.co_name == "<lambda>" else code.co_name


def _find_lambda(module_tree: ast.Module, code: CodeType) -> ast.Lambda | None:
    """A line may hold several lambdas. This one is the innermost whose body holds the most of the instructions."""
    instructions: list[Any] = []  # the start and the end of each
    for line, end_line, column, end_column in code.co_positions():
        if None not in (line, end_line, column, end_column):
            instructions.append(((line, column), (end_line, end_column)))

    def rank(node: ast.Lambda) -> tuple[int, int]:
        body_start = (node.body.lineno, node.body.col_offset)
        body_end = (node.body.end_lineno, node.body.end_col_offset)
        return sum(body_start <= start and end <= body_end for start, end in instructions), node.col_offset

    lambdas = [node for node in ast.walk(module_tree) if isinstance(node, ast.Lambda)]
    return max((node for node in lambdas if node.lineno == code.co_firstlineno), key=rank, default=None)


def _as_def(node: ast.Lambda) -> ast.FunctionDef:
    (definition,) = ast.parse(f"def {LAMBDA_NAME}(): pass").body
    assert isinstance(definition, ast.FunctionDef)
    definition.args = node.args
    definition.body = [ast.Return(node.body)]
    return ast.copy_location(definition, node)


def _places_to_search(value: type | FunctionType) -> list[tuple[str, int | None]]:
    """Returns the texts that may hold the definition, each with a line that lies within it, if one is known."""
    codes = [function.__code__ for function in functions_of(value)]
    if codes:
        return [(_text_of_file(code.co_filename), code.co_firstlineno) for code in codes]
    newest_first = reversed(texts_of(sys.modules.get(value.__module__)))
    return [(text, None) for text in newest_first]


def _text_of_file(name: str) -> str:
    return "".join(linecache.getlines(name))  # linecache also holds a notebook's cells


def spans(node: DefinitionNode, line: int) -> bool:
    """Tells whether the line lies within the definition, or its decorators."""
    first_line = min(part.lineno for part in [node, *node.decorator_list])
    return first_line <= line <= (node.end_lineno or 0)


def used_globals(table: symtable.SymbolTable, runs_at_once: bool = True) -> Iterator[tuple[str, bool]]:
    """Yields each global name that the code uses, and whether it is needed as soon as the definition runs."""
    in_class_body = table.get_type() == "class"  # where a name that is also assigned may first be read as a global
    for symbol in table.get_symbols():
        may_read_global = symbol.is_referenced() and (symbol.is_global() or in_class_body)
        if symbol.is_declared_global() or may_read_global:
            yield symbol.get_name(), runs_at_once
    for inner in table.get_children():
        # Comprehensions and the factory have a function's scope, but run where they stand.
        runs_in_place = inner.get_type() != "function" or inner.get_name().endswith(("comp", "genexpr", FACTORY_NAME))
        yield from used_globals(inner, runs_at_once and runs_in_place)
