"""Writes a module that rebuilds some classes, functions and values, with all that they use and nothing else.

The script itself never runs again, so it needs no `if __name__ == "__main__"`. Code goes as source, and all else as the
value that it has now: globals, defaults, closures and attributes.
"""

import ast
import builtins
import functools
import inspect
import math
import os
import symtable
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from rl.bundling import definitions, values
from rl.bundling.definitions import FACTORY_NAME, DefinitionNode, FunctionNode
from rl.bundling.modules import local_closure, local_path
from rl_core.errors import InputError

LITERAL_TYPES = (type(None), bool, int, float, str, bytes, range)  # whose repr is their source
SECRET_SUFFIXES = ("KEY", "SECRET", "PASSWORD")


@dataclass
class WrittenObject:
    value: Any  # kept alive, so that no other object gets its id
    name: str | None  # None while its definition is being written


class GlobalUse(NamedTuple):
    name: str
    value: Any
    where: str  # says what uses it, for errors


class SourceWriter:
    """Collects the statements of one module. Ask for an `expression` for each value, and then for the `text`."""

    def __init__(self) -> None:
        self.modules: set[str] = set()  # the names of those that the text imports
        self.defined: list[str] = []  # the names of the classes and functions that it defines
        self._statements: list[str] = []
        self._globals: dict[str, Any] = {}
        self._written: dict[int, WrittenObject] = {}  # by id
        self._deferred: list[GlobalUse] = []  # globals that are needed only once a function is called
        self._postpones_annotations = False

    def text(self) -> str:
        """Returns the module, in which every expression that was returned so far is valid."""
        while self._deferred:
            self._bind_global(*self._deferred.pop())
        _refuse_changed_modules(self.modules)
        header = ["from __future__ import annotations"] if self._postpones_annotations else []
        return "\n\n".join(header + self._statements) + "\n"

    def expression(self, value: Any, where: str) -> str:
        """Returns source that evaluates to the value, and adds the statements that it needs.

        `where` says what uses the value, for errors.
        """
        if written := self._written.get(id(value)):
            if written.name is None:
                raise InputError(f"{where} refers back to its user. Define both at the top level.")
            return written.name

        kind = type(value)
        source_of = functools.partial(self.expression, where=where)
        if kind in LITERAL_TYPES:
            return _literal(value)
        if kind in (list, tuple, set, frozenset):
            as_list = "[" + ", ".join(map(source_of, value)) + "]"
            return as_list if kind is list else f"{kind.__name__}({as_list})"
        if kind is dict:
            entries = [f"{source_of(key)}: {source_of(item)}" for key, item in value.items()]
            return "{" + ", ".join(entries) + "}"
        if call := values.constructor_call(value):
            return f"{source_of(call.function)}(*{source_of(call.args)}, **{source_of(call.keywords)})"
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return f"__import__('importlib').import_module({value.__name__!r})"
        if path := values.import_path(value):
            self.modules.add(path.module)
            return f"__import__('pkgutil').resolve_name('{path.module}:{path.name}')"
        if callable(value) and isinstance(inspect.unwrap(value), type | FunctionType) and not inspect.ismethod(value):
            return self._define(value)
        raise InputError(
            f"{where} is of type {kind.__name__}, which cannot be written as source. Use plain data, or build it "
            "inside your class or function, or in a module of its own."
        )

    def _bind_global(self, name: str, value: Any, where: str) -> None:
        """Adds the import or the assignment that gives a global name its value."""
        if name in self._globals:
            if self._globals[name] is not value:
                raise InputError(f'two different things are called "{name}". Rename one, or run their cells again.')
            return
        self._globals[name] = value

        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            self._statements.append(f"import {_with_alias(value.__name__, name)}")
            return
        path = values.import_path(value)
        if path and path.name.isidentifier():
            self.modules.add(path.module)
            self._statements.append(f"from {path.module} import {_with_alias(path.name, name)}")
            return

        source = self.expression(value, where)
        if source == name:  # its `def` or `class` statement has bound it
            return
        self._statements.append(f"{name} = {source}")
        if type(value) in (list, dict, set):  # another name for it must not get a copy
            self._written.setdefault(id(value), WrittenObject(value, name))
        elif type(value) is str and source == repr(value) and name.upper().endswith(SECRET_SUFFIXES):
            warnings.warn(f"{name} is written into the run folder. Keep a secret in a variable instead.", stacklevel=1)

    def _define(self, value: Any) -> str:
        """Adds the definition of a class or a function, and returns the name that it gets.

        A library's decorators run again. The user's own do not: what they did is in the closure and the attributes.
        """
        wrapped_by_library = _is_wrapped_by_library(value)
        original = inspect.unwrap(value) if wrapped_by_library else value
        node, module_tree = definitions.find_definition(original)
        scope = definitions.globals_of(original)
        closure = {name: item for name, item in definitions.closure_of(original).items() if item is not value}
        is_nested = "<locals>" in original.__qualname__
        is_global = scope.get(node.name) is value and not closure and not is_nested
        if wrapped_by_library and not (node.decorator_list and (is_global or is_nested)):
            raise InputError(
                f"{node.name} is wrapped by a library. Apply that with @, outside any decorator of your own."
            )

        name = node.name if is_global else f"_{node.name}_{len(self._written)}"
        self._written[id(value)] = WrittenObject(value, None)
        self._freeze_defaults(node, original)
        _freeze_file_name(node, scope)
        if not (wrapped_by_library or isinstance(value, type)):
            node.decorator_list = []
        code = ast.unparse(node) if is_global else self._code_with_closure(node, name, closure)

        if any(getattr(statement, "module", "") == "__future__" for statement in module_tree.body):
            self._postpones_annotations = True
        self._note_imports(node, scope)
        self._bind_used_globals(code, scope, defined_name=name, user=node.name)
        self._statements.append(code)
        self._written[id(value)] = WrittenObject(value, name)
        self.defined.append(node.name)
        if not wrapped_by_library:
            self._statements += self._attribute_assignments(value, name)
        return name

    def _code_with_closure(self, node: DefinitionNode, name: str, closure: dict[str, Any]) -> str:
        """Returns the definition inside a factory whose parameters are its closure, and a call of that factory."""
        arguments = [self.expression(item, f'"{key}", which {node.name} uses,') for key, item in closure.items()]
        (factory,) = ast.parse(f"def {FACTORY_NAME}({', '.join(closure)}): return {node.name}").body
        assert isinstance(factory, ast.FunctionDef)
        factory.body.insert(0, node)
        return f"{ast.unparse(factory)}\n{name} = {FACTORY_NAME}({', '.join(arguments)})"

    def _bind_used_globals(self, code: str, scope: dict[str, Any], defined_name: str, user: str) -> None:
        for name, needed_at_once in definitions.used_globals(symtable.symtable(code, "", "exec")):
            if name not in scope or name == defined_name or name.startswith("__"):
                continue
            if scope[name] is getattr(builtins, name, ...):
                continue
            use = GlobalUse(name, scope[name], f'"{name}", which {user} uses,')
            if needed_at_once:
                self._bind_global(*use)
            else:
                self._deferred.append(use)  # so that two definitions may use each other

    def _freeze_defaults(self, node: DefinitionNode, value: Any) -> None:
        """Replaces each default argument by the value that it has now. Evaluated again, it might come out otherwise."""
        for function in definitions.functions_of(value):
            code = function.__code__
            for inner in ast.walk(node):
                if not isinstance(inner, FunctionNode):
                    continue
                if inner.name == definitions.defined_name(code) and definitions.spans(inner, code.co_firstlineno):
                    self._freeze_defaults_of(inner, function)

    def _freeze_defaults_of(self, node: FunctionNode, function: FunctionType) -> None:
        signature = node.args
        for index, (written, value) in enumerate(zip(signature.defaults, function.__defaults__ or (), strict=False)):
            signature.defaults[index] = self._frozen_default(written, value, node.name)
        keyword_values = function.__kwdefaults__ or {}
        for index, parameter in enumerate(signature.kwonlyargs):
            if keyword_default := signature.kw_defaults[index]:
                value = keyword_values.get(parameter.arg)
                signature.kw_defaults[index] = self._frozen_default(keyword_default, value, node.name)

    def _frozen_default(self, written: ast.expr, value: Any, function_name: str) -> ast.expr:
        try:
            source = self.expression(value, f"a default of {function_name}")
        except InputError:
            if isinstance(written, ast.Call):  # such as a new parser, which the call can make again
                return written
            raise
        return ast.parse(source, mode="eval").body

    def _attribute_assignments(self, value: Any, name: str) -> list[str]:
        """Returns statements that restore the attributes which may have been set after the definition ran."""
        attributes = _function_attributes(value) if isinstance(value, FunctionType) else _class_attributes(value)
        statements = []
        for key, item in attributes.items():
            try:
                statements.append(f"{name}.{key} = {self.expression(item, f'{name}.{key}')}")
            except InputError:
                if not isinstance(value, type):  # in a class, the class statement has made the attribute
                    raise
        return statements

    def _note_imports(self, node: ast.AST, scope: dict[str, Any]) -> None:
        """Records the modules that the definition imports, and imports each submodule that it reaches with a dot."""
        for inner in ast.walk(node):
            if isinstance(inner, ast.Import):
                self.modules.update(alias.name for alias in inner.names)
            elif isinstance(inner, ast.ImportFrom):
                self.modules.add(inner.module or "")
            elif isinstance(inner, ast.Attribute):
                dotted_name = ast.unparse(inner)
                first_name, _, _ = dotted_name.partition(".")
                if dotted_name in sys.modules and first_name in scope:  # as after `import a.b`
                    self._statements.append(f"__import__({dotted_name!r})")


def _literal(value: Any) -> str:
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    if type(value) is str and (variable := values.secret_variable(value)):
        return f"__import__('os').environ[{variable!r}]"
    return repr(value)


def _with_alias(imported: str, alias: str) -> str:
    return imported if imported == alias else f"{imported} as {alias}"


def _is_wrapped_by_library(value: Any) -> bool:
    if isinstance(value, type) or not hasattr(value, "__wrapped__"):
        return False
    if not isinstance(value, FunctionType):
        return True
    wrapper_module = value.__globals__.get("__name__", "")
    return wrapper_module != "__main__" and not local_path(wrapper_module)


def _freeze_file_name(node: DefinitionNode, scope: dict[str, Any]) -> None:
    """Replaces `__file__` by the script's path, since in the run it would be the bundle's."""
    if "__file__" not in scope:
        return
    for inner in ast.walk(node):
        if isinstance(inner, ast.Name) and inner.id == "__file__":
            inner.id = repr(os.path.abspath(scope["__file__"]))


def _function_attributes(function: FunctionType) -> dict[str, Any]:
    attributes = {key: item for key, item in vars(function).items() if key != "__wrapped__"}
    if function.__name__ != function.__code__.co_name:
        attributes["__name__"] = function.__name__
    if hasattr(function, "__wrapped__"):
        attributes["__wrapped__"] = function.__wrapped__
        attributes["__doc__"] = function.__doc__
    return attributes


def _class_attributes(cls: Any) -> dict[str, Any]:
    plain_types = (*LITERAL_TYPES, list, dict, tuple)
    return {key: item for key, item in vars(cls).items() if not key.startswith("_") and type(item) in plain_types}


def _refuse_changed_modules(imported: set[str]) -> None:
    """Refuses a script that assigns to a local module, as in `settings.MODE = "strict"`. Only its file is copied."""
    copied_paths = local_closure(imported)
    if not copied_paths:
        return
    script = sys.modules["__main__"]
    for target in _assigned_attributes(script):
        owner = vars(script).get(ast.unparse(target.value))
        if isinstance(owner, ModuleType) and local_path(owner.__name__) in copied_paths:
            raise InputError(
                f"{ast.unparse(target)} is set in your script, but the run would import the module anew. "
                "Set it in the module's file, or pass it in env_args."
            )


def _assigned_attributes(script: ModuleType) -> Iterator[ast.Attribute]:
    for text in definitions.texts_of(script):
        try:
            tree = ast.parse(text)
        except SyntaxError:
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield node
