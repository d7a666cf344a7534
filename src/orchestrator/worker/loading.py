"""Finds the environment that an id names, and builds it."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import pkgutil
import re
import sys
import traceback
import zlib
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

import rl_envs
from orchestrator.worker import threads
from orchestrator.worker.protocol import Load, Loaded
from rl_core.errors import InputError, suggest

BUNDLED = [module.name for module in pkgutil.iter_modules(rl_envs.__path__) if not module.name.startswith("_")]
COMPARED = 50_000  # examples of each split that are searched for overlap


def load_environment(env: Load, warn: Callable[[str], None]) -> Any:
    """A Classic or a Taskset. Each is imported late, since verifiers 0.4 has only the second."""
    place = locate(env.id, env.version, warn)
    module = _import_file(place) if isinstance(place, Path) else importlib.import_module(place)
    if "Taskset" in {base.__name__ for name in getattr(module, "__all__", ()) for base in _bases(module, name)}:
        from orchestrator.worker.taskset import Taskset

        return Taskset(module, env.args, env.model)
    if not hasattr(module, "load_environment"):
        raise InputError(f"{module.__file__} defines no load_environment(), and names no v1 Taskset in __all__.")
    from orchestrator.worker.classic import Classic

    _check_args(module.load_environment, env.args)
    environment = module.load_environment(**env.args)
    if not hasattr(environment, "rubric"):
        raise InputError(f"load_environment() returned {type(environment).__name__}, not a verifiers environment.")
    if ignored := [key for key, value in environment.sampling_args.items() if value and key != "n"]:
        warn(f"its own sampling_args ({', '.join(ignored)}) are not used. Set them under [sampling].")
    unsafe = env.threads is None and threads.unsafe_use(Path(module.__file__ or ""))
    if unsafe:
        warn(
            f'its source has "{unsafe}", so its synchronous functions run one at a time. '
            "If threads are safe, set threads = true."
        )
    return Classic(environment, env.model, threaded=env.threads is not False and not unsafe)


def load_examples(environment: Any, load: Load, warn: Callable[[str], None]) -> tuple[dict[str, Any], Loaded]:
    """Without eval examples of its own, an environment is evaluated on its training examples."""
    examples: dict[str, Any] = {split: environment.examples(split) for split in load.splits}
    if load.eval_is_optional and (held_out := _optional_eval_examples(environment, warn)):
        examples["eval"] = held_out
    if lacks_eval := "eval" in examples and not examples["eval"]:
        examples["eval"] = examples.get("train") or environment.examples("train")
    if not all(examples.values()):
        raise InputError("it has no training examples.")
    if load.splits == ["eval"] and environment.eval_note:
        warn(environment.eval_note)
    low, high = map(float, environment.reward_range or (0, 1))
    if not low < high:
        raise InputError(f"its reward_range is ({low:g}, {high:g}). Write it as (lowest, highest).")
    compared = COMPARED if load.hashed else 0
    hashes = {
        split: [zlib.crc32(environment.identity(each).encode()) for each in islice(rows, compared)]
        for split, rows in examples.items()
    }
    return examples, Loaded({split: len(rows) for split, rows in examples.items()}, [low, high], hashes, lacks_eval)


def _optional_eval_examples(environment: Any, warn: Callable[[str], None]) -> Any:
    try:
        return environment.examples("eval")
    except Exception as error:
        traceback.print_exc()
        warn(f"its eval examples did not load, so the run has no held-out score: {explain(error)}")
        return None


def explain(error: BaseException) -> str:
    """Why an environment did not load, and the cure where we know it."""
    if isinstance(error, InputError):
        return str(error)
    if type(error).__name__ == "ValidationError":  # pydantic's, of the environment's arguments
        problems = error.errors()  # type: ignore[attr-defined]
        return "; ".join(
            f"{'.'.join(map(str, each['loc']))} = {each['input']!r:.60}: {each['msg']}" for each in problems
        )
    cause: BaseException | None = error
    while cause and not isinstance(cause, ModuleNotFoundError):  # verifiers hides it under "Could not import"
        cause = cause.__cause__
    if isinstance(cause, ModuleNotFoundError) and cause.name:
        if cause.name.startswith("verifiers."):
            return f'it needs "{cause.name}", which is in another version of verifiers. Set python in its [[env]].'
        return f'it needs the module "{cause.name}". Install it with: uv pip install --python {sys.executable} PACKAGE'
    text = str(error) if type(error) in (ValueError, OSError) else f"{type(error).__name__}: {error}"
    if key := re.search(r"\b[A-Z][A-Z0-9_]*_(KEY|TOKEN)\b", text):
        text += f"\nSet {key[0]} in your shell, or in a file that env_file names."
    return text


def _bases(module: ModuleType, name: str) -> tuple[type, ...]:
    return getattr(getattr(module, name, None), "__mro__", ())


def locate(id: str, version: str | None, warn: Callable[[str], None]) -> Path | str:
    """A file, or a module's name. By path, then under ./environments, then among installed modules, then among ours."""
    owner, _, last = id.rpartition("/")
    name = last.replace("-", "_")
    path = Path(id).expanduser()
    places = [path, path.parent / name]
    if not owner:
        places += [Path("environments", each) for each in (name, last, f"{name}.py")]
    if file := next(filter(None, map(_module_file, places)), None):
        if version:
            warn(f"version = {version} is not checked, since it is loaded from {file}.")
        return file
    if id.endswith(".py") or not name.isidentifier() or id.startswith((".", "/", "~")) or "/" in owner:
        raise InputError(
            f"there is no such file, nor a folder that holds {name.removesuffix('.py')}.py or __init__.py."
        )

    if importlib.util.find_spec(name):
        _check_version(name, version)
        return name
    install = f"Install it with: rl env install {id}"
    if name in BUNDLED and owner in ("", "primeintellect"):
        if owner:
            warn(f"it is not installed, so Tercet's own {last} stands in, which is not the same one. {install}")
        elif version:
            raise InputError("a bundled environment has no version. Remove the key.")
        return f"rl_envs.{name}"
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
