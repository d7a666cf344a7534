"""The user's own modules: those that are not installed, and so must be copied into a run."""

import ast
import importlib.util
import os
import sysconfig
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from rl_core.errors import InputError

Module = ModuleType | str | os.PathLike[str]
MAX_BYTES = 100 * 2**20


def local_home(name: str) -> Path | None:
    """The file or folder of a module's top package, unless every process of this interpreter can import it."""
    if (top := name.partition(".")[0]) == "__main__" or not (place := _place(top)):
        return None
    shared = [*(sysconfig.get_path(key) for key in ("stdlib", "purelib", "platlib")), Path(__file__).parents[2]]
    path = Path(place).resolve()
    installed = any(path.is_relative_to(Path(str(each)).resolve()) for each in shared)
    return None if installed or {"site-packages", "dist-packages"} & set(path.parts) else path


def find(module: Module) -> Path:
    """A module, its name, or its path."""
    name = module.__name__ if isinstance(module, ModuleType) else os.fspath(module)
    if not isinstance(module, ModuleType) and (path := Path(name).expanduser()).exists():
        return path.resolve()
    if place := _place(name.partition(".")[0]):
        return Path(place)
    raise InputError(f'local_modules: "{name}" is no module, file or folder.')


def with_imports(names: set[str]) -> set[Path]:
    """Those of these modules that are local, and the local ones that their files import."""
    found, waiting = set[Path](), list(names)
    while waiting:
        if (path := local_home(waiting.pop())) and path not in found:
            found.add(path)
            for file in path.rglob("*.py") if path.is_dir() else [path]:
                with suppress(SyntaxError, ValueError):
                    for node in ast.walk(ast.parse(file.read_bytes())):
                        waiting += [each.name for each in node.names] if isinstance(node, ast.Import) else []
                        waiting += [node.module or ""] if isinstance(node, ast.ImportFrom) and not node.level else []
    return found


def _place(top: str) -> str | None:
    with suppress(ImportError, ValueError):
        if top.isidentifier() and (spec := importlib.util.find_spec(top)):
            return next(iter(spec.submodule_search_locations or ()), spec.origin if spec.has_location else None)
    return None


def read(path: Path) -> dict[str, bytes]:
    """Its files, by their paths in the bundle. Hidden files and env files may hold secrets, and are left out."""
    found = [path] if path.is_file() else [each for each in path.rglob("*") if each.is_file()]
    named = {each.relative_to(path.parent): each for each in found if each.suffix not in (".pyc", ".env")}
    named = {name: each for name, each in named.items() if not any(part.startswith(".") for part in name.parts)}
    if sum(each.stat().st_size for each in named.values()) > MAX_BYTES:
        raise InputError(f"the module {path} is larger than the limit of 100 MiB. Move its data out, or install it.")
    return {str(name): each.read_bytes() for name, each in named.items()}
