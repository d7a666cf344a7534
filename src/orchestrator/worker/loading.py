"""Finds the environment that an id names, and builds it."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import rl_envs
from rl_core.config import Env
from rl_core.errors import InputError, suggest

BUNDLED = [module.name for module in pkgutil.iter_modules(rl_envs.__path__)]


def load_environment(env: Env, warn: Callable[[str], None]) -> Any:
    try:
        module = _find(env, warn)
        if not hasattr(module, "load_environment"):
            raise InputError(
                f"{module.__file__} defines no load_environment(). Only classic verifiers environments work yet."
            )
        _check_args(module.load_environment, env.args)
        environment = module.load_environment(**env.args)
    except ModuleNotFoundError as error:
        raise InputError(f'it needs the module "{error.name}". Install it here, with uv add.') from error
    if not hasattr(environment, "rubric"):
        raise InputError(f"load_environment() returned {type(environment).__name__}, not a verifiers environment.")
    if environment.tool_defs:
        raise InputError("it uses tools, and tool calling is not available yet.")
    if ignored := [key for key, value in environment.sampling_args.items() if value and key != "n"]:
        warn(f"its own sampling_args ({', '.join(ignored)}) are not used. Set them under [sampling].")
    return environment


def _find(env: Env, warn: Callable[[str], None]) -> ModuleType:
    """By path, then under ./environments, then among installed modules, then among ours."""
    owner, _, last = env.id.rpartition("/")
    name = last.replace("-", "_")
    path = Path(env.id).expanduser()
    places = [path, path.parent / name]
    if not owner:
        places += [Path("environments", each) for each in (name, last, f"{name}.py")]
    if file := next(filter(None, map(_module_file, places)), None):
        if env.version:
            warn(f"version = {env.version} is not checked, since it is loaded from {file}.")
        return _import_file(file)
    if env.id.endswith(".py") or not name.isidentifier() or env.id.startswith((".", "/", "~")) or "/" in owner:
        raise InputError(
            f"there is no such file, nor a folder that holds {name.removesuffix('.py')}.py or __init__.py."
        )

    if importlib.util.find_spec(name):
        _check_version(name, env.version)
        return importlib.import_module(name)
    install = f"Install it with: prime env install {env.id}"
    if name in BUNDLED and owner in ("", "primeintellect"):
        if owner:
            warn(f"it is not installed, so Tercet's own {last} stands in, which is not the same one. {install}")
        elif env.version:
            raise InputError("a bundled environment has no version. Remove the key.")
        return importlib.import_module(f"rl_envs.{name}")
    if owner:
        raise InputError(f"it is not installed. {install}")
    local = [entry.stem for entry in Path("environments").glob("[!._]*")]
    raise InputError(
        f"no file, installed module or bundled environment has this name. {suggest(name, BUNDLED + local)}"
    )


def _module_file(path: Path) -> Path | None:
    name = path.resolve().name.replace("-", "_")
    options = (
        [path] if path.suffix == ".py" else [path / f"{name}.py", path / name / "__init__.py", path / "__init__.py"]
    )
    return next((option.resolve() for option in options if option.is_file()), None)


def _import_file(file: Path) -> ModuleType:
    home = file.parent if file.name == "__init__.py" else file
    name = home.stem.replace("-", "_")
    if name in sys.modules or name in sys.stdlib_module_names:
        name += "_environment"
    sys.path.append(str(home.parent))  # for its neighbours; last, so that they shadow nothing
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _check_version(name: str, wanted: str | None) -> None:
    if wanted in (None, "latest"):
        return
    installed = next((found.version for found in importlib.metadata.distributions(name=name)), "none")
    if installed != wanted:
        raise InputError(f"version {wanted} is asked for, but the installed version is {installed}. Change either.")


def _check_args(function: Callable[..., Any], args: dict[str, Any]) -> None:
    signature = inspect.signature(function)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        for name in args.keys() - signature.parameters.keys():
            raise InputError(f'it has no argument "{name}". {suggest(name, signature.parameters)}')
    try:
        signature.bind(**args)
    except TypeError as error:
        raise InputError(f"{error}. Add it to the environment's args.") from None
