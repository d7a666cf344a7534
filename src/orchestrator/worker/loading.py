"""Finds the environment that an id names, and builds it."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import json
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import rl_envs
from orchestrator.worker import fingerprints, threads
from orchestrator.worker.limits import Limits
from orchestrator.worker.protocol import Load, Loaded
from rl_core.errors import InputError, suggest
from rl_envs import _notes
from rl_envs._data import splits

BUNDLED = [module.name for module in pkgutil.iter_modules(rl_envs.__path__) if not module.name.startswith("_")]


@dataclass
class Built:
    environment: Any  # a Classic or a Taskset
    source_fingerprint: str
    looks_for_thinking: bool  # in a reply's content, by its parser, its source or its args


def load_environment(env: Load, warn: Callable[[str], None], say: Callable[[str], None] = print) -> Built:
    """Each kind is imported late, since verifiers 0.4 has only tasksets."""
    splits.RULE.set(env.split_rule)
    _notes.LISTENER.set(_notes.Listener(say, warn))
    place, loaded_before = locate(env.id, env.version, warn), set(sys.modules)
    module = _import_file(place) if isinstance(place, Path) else importlib.import_module(place)
    limits = Limits(env.timeout, env.time_limit)
    is_bundled = module.__name__.startswith("rl_envs.")
    if "Taskset" in {base.__name__ for name in getattr(module, "__all__", ()) for base in _bases(module, name)}:
        from orchestrator.worker.taskset.runner import Taskset

        environment: Any = Taskset(module, env.args, env.model, limits)
        sources = fingerprints.own_sources(module, loaded_before)
    else:
        from orchestrator.worker.classic.runner import Classic

        classic = _build_classic(module, env.args, warn)
        sources = fingerprints.own_sources(module, loaded_before)
        unsafe = env.threads is None and not is_bundled and threads.unsafe_use(sources)
        if unsafe:
            warn(
                f'its source has "{unsafe}", so its synchronous functions run one at a time. '
                "If threads are safe, set threads = true."
            )
        environment = Classic(classic, env.model, env.threads is not False and not unsafe, limits)
    written = [json.dumps(env.args), *([] if is_bundled else sources)]
    looks_for_thinking = environment.parses_thinking or any("think>" in text for text in written)
    return Built(environment, fingerprints.of_texts(sources), looks_for_thinking)


def _build_classic(module: ModuleType, args: dict[str, Any], warn: Callable[[str], None]) -> Any:
    if not hasattr(module, "load_environment"):
        raise InputError(f"{module.__file__} defines no load_environment(), and names no v1 Taskset in __all__.")
    _check_args(module.load_environment, args)
    environment = module.load_environment(**args)
    if not hasattr(environment, "rubric"):
        raise InputError(f"load_environment() returned {type(environment).__name__}, not a verifiers environment.")
    if ignored := [key for key, value in environment.sampling_args.items() if value and key != "n"]:
        warn(f"its own sampling_args ({', '.join(ignored)}) are not used. Set them under [sampling].")
    return environment


def load_examples(built: Built, load: Load, warn: Callable[[str], None]) -> tuple[dict[str, Any], Loaded]:
    """Without eval examples of its own, an environment is evaluated on its training examples."""
    environment = built.environment
    examples: dict[str, Any] = {split: environment.examples(split) for split in load.splits}
    if load.eval_is_optional and (held_out := _optional_eval_examples(environment, warn)):
        examples["eval"] = held_out
    if lacks_eval := "eval" in examples and not examples["eval"]:
        examples["eval"] = examples.get("train") or environment.examples("train")
    if not all(examples.values()):
        raise InputError("it has no training examples.")
    if load.splits == ["eval"] and environment.eval_note:
        warn(environment.eval_note)
    low, high = map(float, environment.stated_range or environment.weights_range)
    if environment.stated_range and not low < high:
        raise InputError(f"its reward_range is ({low:g}, {high:g}). Write it as (lowest, highest).")
    loaded = Loaded(
        sizes={split: len(rows) for split, rows in examples.items()},
        reward_range=[low, high] if low < high else [0, 1],
        range_is_stated=bool(environment.stated_range),
        fingerprints={"source": built.source_fingerprint},
        hashes={},
        lacks_eval=lacks_eval,
    )
    for split, rows in examples.items():
        loaded.fingerprints[split], hashes = fingerprints.of_examples(environment.texts(rows))
        loaded.hashes[split] = hashes.hex()
    return examples, loaded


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
