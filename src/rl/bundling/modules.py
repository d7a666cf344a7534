"""Finds and reads the user's local modules. They are not installed, and so must be copied into a run."""

import ast
import importlib.util
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from rl_core.errors import InputError

Module = ModuleType | str | os.PathLike[str]
MAX_BYTES = 100 * 2**20


def local_path(name: str) -> Path | None:
    """Returns the file or folder of a module's top package, unless every process of this interpreter can import it."""
    top_package, _, _ = name.partition(".")
    location = None if top_package == "__main__" else _locate(top_package)
    if not location:
        return None
    path = Path(location).resolve()
    return None if _is_installed(path) else path


def find(module: Module) -> Path:
    """Returns the file or folder of an entry of `local_modules`, which is a module, its name or its path."""
    if isinstance(module, ModuleType):
        name = module.__name__
    else:
        name = os.fspath(module)
        path = Path(name).expanduser()
        if path.exists():
            return path.resolve()
    top_package, _, _ = name.partition(".")
    location = _locate(top_package)
    if not location:
        raise InputError(f'local_modules: "{name}" is no module, file or folder.')
    return Path(location)


def local_closure(names: set[str]) -> set[Path]:
    """Returns the paths of those of these modules that are local, and of the local ones that they import in turn."""
    paths: set[Path] = set()
    unvisited = list(names)
    while unvisited:
        path = local_path(unvisited.pop())
        if not path or path in paths:
            continue
        paths.add(path)
        python_files = path.rglob("*.py") if path.is_dir() else [path]
        for file in python_files:
            unvisited += _absolute_imports(file)
    return paths


def read(path: Path) -> dict[str, bytes]:
    """Returns a module's files by their paths in the bundle. It leaves out hidden and env files, for their secrets."""
    candidates = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    files = {}
    for file in candidates:
        name = file.relative_to(path.parent)
        is_hidden = any(part.startswith(".") for part in name.parts)
        if not is_hidden and file.suffix not in (".pyc", ".env"):
            files[str(name)] = file
    if sum(file.stat().st_size for file in files.values()) > MAX_BYTES:
        raise InputError(f"the module {path} is larger than the limit of 100 MiB. Move its data out, or install it.")
    return {name: file.read_bytes() for name, file in files.items()}


def _is_installed(path: Path) -> bool:
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    libraries = [Path(sysconfig.get_path(key)) for key in ("stdlib", "purelib", "platlib")]
    tercet_source = Path(__file__).parents[2]
    return any(path.is_relative_to(folder.resolve()) for folder in [*libraries, tercet_source])


def _locate(top_package: str) -> str | None:
    """Returns a package's folder or a module's file, without importing it."""
    if not top_package.isidentifier():
        return None
    try:
        spec = importlib.util.find_spec(top_package)
    except (ImportError, ValueError):
        return None
    if not spec:
        return None
    folders = list(spec.submodule_search_locations or ())
    if folders:
        return folders[0]
    return spec.origin if spec.has_location else None


def _absolute_imports(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module or ""
