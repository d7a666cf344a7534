"""Finds the environment that an id names, builds it, and loads its examples.

The errors and warnings here call the environment "it". The orchestrator puts its name before them.
"""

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
from orchestrator.worker import fingerprints
from orchestrator.worker.limits import Limits
from orchestrator.worker.protocol import Load, Loaded
from orchestrator.worker.runner import EnvRunner, Warn
from orchestrator.worker.threads import Caller, ThreadedCaller, find_unsafe_code
from rl_core.errors import InputError, suggest
from rl_envs import _notes
from rl_envs._data import images, splits

BUNDLED = [module.name for module in pkgutil.iter_modules(rl_envs.__path__) if not module.name.startswith("_")]
KEY_VARIABLE = re.compile(r"\b[A-Z][A-Z0-9_]*_(KEY|TOKEN)\b")


@dataclass
class LoadedEnvironment:
    """Holds an environment that is ready to run, and what its source tells us."""

    runner: EnvRunner
    source_fingerprint: str
    looks_for_thinking: bool  # in a reply's content, to judge by its parser, its source or its args


def load_environment(load: Load, warn: Warn, report_stage: Callable[[str], None] = print) -> LoadedEnvironment:
    splits.RULE.set(load.split_rule)
    images.CHECK.set(_check_image if load.sees_images else None)
    _notes.LISTENER.set(_notes.Listener(report_stage, warn))
    location = locate(load.id, load.version, warn)
    imported_before = set(sys.modules)
    module = _import_file(location) if isinstance(location, Path) else importlib.import_module(location)
    limits = Limits(load.timeout, load.time_limit)

    # Each runner is imported late, since verifiers 0.4 has only tasksets.
    # The sources are read after the environment is built, since building it may import more of them.
    runner: EnvRunner
    if _exports_taskset(module):
        from orchestrator.worker.taskset.runner import TasksetRunner

        runner = TasksetRunner(module, load.args, load.model, limits)
        sources = fingerprints.environment_sources(module, imported_before)
    else:
        from orchestrator.worker.classic.runner import ClassicRunner

        environment = _build_classic(module, load.args, warn)
        sources = fingerprints.environment_sources(module, imported_before)
        caller = _choose_caller(load.threads, _written_by_user(module, imported_before), warn)
        runner = ClassicRunner(environment, load.model, caller, limits)

    users_texts = [json.dumps(load.args), *_written_by_user(module, imported_before)]
    looks_for_thinking = runner.parses_thinking or any("think>" in text for text in users_texts)
    return LoadedEnvironment(runner, fingerprints.of_texts(sources), looks_for_thinking)


def _exports_taskset(module: ModuleType) -> bool:
    """Returns whether `__all__` names a v1 Taskset. It goes by the class's name, so as not to import the v1 API."""
    for name in getattr(module, "__all__", ()):
        bases = getattr(getattr(module, name, None), "__mro__", ())
        if any(base.__name__ == "Taskset" for base in bases):
            return True
    return False


def _written_by_user(module: ModuleType, imported_before: set[str]) -> list[str]:
    """Returns the sources to search for clues. We know what a bundled environment needs."""
    ours = {name for name in sys.modules if name.startswith("rl_envs")}
    return fingerprints.environment_sources(module, imported_before | ours, with_own_file=module.__name__ not in ours)


def _choose_caller(use_threads: bool | None, sources: list[str], warn: Warn) -> Caller:
    """Returns the way to call synchronous functions. Unless the config chooses, they get threads if that looks safe."""
    if use_threads is not None:
        return ThreadedCaller() if use_threads else Caller()
    unsafe_code = find_unsafe_code(sources)
    if not unsafe_code:
        return ThreadedCaller()
    warn(
        f'its source has "{unsafe_code}", so its synchronous functions run one at a time. '
        "If threads are safe, set threads = true."
    )
    return Caller()


def _build_classic(module: ModuleType, args: dict[str, Any], warn: Warn) -> Any:
    if not hasattr(module, "load_environment"):
        raise InputError(f"{module.__file__} defines no load_environment(), and names no v1 Taskset in __all__.")
    _check_args(module.load_environment, args)
    environment = module.load_environment(**args)
    if not hasattr(environment, "rubric"):
        raise InputError(f"load_environment() returned {type(environment).__name__}, not a verifiers environment.")
    ignored = [key for key, value in environment.sampling_args.items() if value and key != "n"]
    if ignored:
        warn(f"its own sampling_args ({', '.join(ignored)}) are not used. Set them under [sampling].")
    return environment


def _check_args(function: Callable[..., Any], args: dict[str, Any]) -> None:
    signature = inspect.signature(function)
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    for name in args:
        if name not in signature.parameters and not takes_any_keyword:
            raise InputError(f'it has no argument "{name}". {suggest(name, signature.parameters)}')
    try:
        signature.bind(**args)
    except TypeError as error:
        raise InputError(f"{error}. Add it to the environment's args.") from None


def load_examples(environment: LoadedEnvironment, load: Load, warn: Warn) -> tuple[dict[str, Any], Loaded]:
    """Returns the examples by split, and the message that describes them to the orchestrator."""
    runner = environment.runner
    examples: dict[str, Any] = {split: runner.examples(split) for split in load.splits}
    if load.eval_is_optional:
        held_out = _optional_eval_examples(runner, warn)
        if held_out:
            examples["eval"] = held_out
    # Without eval examples of its own, an environment is evaluated on its training examples.
    lacks_eval = "eval" in examples and not examples["eval"]
    if lacks_eval:
        examples["eval"] = examples.get("train") or runner.examples("train")
    if not all(examples.values()):
        raise InputError("it has no training examples.")
    if load.splits == ["eval"] and runner.eval_note:
        _notes.LISTENER.get().say(runner.eval_note)

    loaded = Loaded(
        sizes={split: len(rows) for split, rows in examples.items()},
        reward_range=_reward_range(runner),
        range_is_stated=bool(runner.stated_range),
        fingerprints={"source": environment.source_fingerprint},
        hashes={},
        lacks_eval=lacks_eval,
    )
    for split, rows in examples.items():
        fingerprint, hashes = fingerprints.of_examples(runner.texts(rows))
        loaded.fingerprints[split] = fingerprint
        loaded.hashes[split] = hashes.hex()
    return examples, loaded


def _optional_eval_examples(runner: EnvRunner, warn: Warn) -> Any:
    try:
        return runner.examples("eval")
    except Exception as error:
        traceback.print_exc()
        warn(f"its eval examples did not load, so the run has no held-out score: {explain(error)}")
        return None


def _reward_range(runner: EnvRunner) -> list[float]:
    low, high = map(float, runner.stated_range or runner.weights_range)
    if low < high:
        return [low, high]
    if runner.stated_range:
        raise InputError(f"its reward_range is ({low:g}, {high:g}). Write it as (lowest, highest).")
    return [0, 1]  # no function has a weight, as in a rubric that scores with code of its own


def explain(error: BaseException) -> str:
    """Returns why an environment did not load, and the cure where we know it."""
    if isinstance(error, InputError):
        return str(error)
    if type(error).__name__ == "ValidationError":  # pydantic's, of the environment's arguments
        return "; ".join(_explain_invalid_argument(problem) for problem in error.errors())  # type: ignore[attr-defined]
    module = _missing_module(error)
    if module and module.startswith("verifiers."):
        return f'it needs "{module}", which is in another version of verifiers. Set python in its [[env]].'
    if module:
        return f'it needs the module "{module}". Install it with: uv pip install --python {sys.executable} PACKAGE'
    text = str(error) if type(error) in (ValueError, OSError) else f"{type(error).__name__}: {error}"
    variable = KEY_VARIABLE.search(text)
    if variable:
        text += f"\nSet {variable[0]} in your shell, or in a file that env_file names."
    return text


def _explain_invalid_argument(problem: dict[str, Any]) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    return f"{key} = {problem['input']!r:.60}: {problem['msg']}"


def _missing_module(error: BaseException) -> str | None:
    """Returns the module whose absence has caused an error. verifiers hides that under "Could not import"."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ModuleNotFoundError):
            return cause.name
        cause = cause.__cause__
    return None


def locate(id: str, version: str | None, warn: Warn) -> Path | str:
    """Returns the file or the module's name that an id stands for. An id from the Hub has the form OWNER/NAME.

    It looks at the id as a path, then under ./environments, then among installed modules, and last among our own.
    """
    owner, _, package_name = id.rpartition("/")
    module_name = package_name.replace("-", "_")

    path = Path(id).expanduser()
    candidates = [path, path.parent / module_name]
    if not owner:
        candidates += [Path("environments", name) for name in (module_name, package_name, f"{module_name}.py")]
    for candidate in candidates:
        file = _module_file(candidate)
        if file:
            if version:
                warn(f"version = {version} is not checked, since it is loaded from {file}.")
            return file
    looks_like_path = id.endswith(".py") or id.startswith((".", "/", "~")) or "/" in owner
    if looks_like_path or not module_name.isidentifier():
        stem = module_name.removesuffix(".py")
        raise InputError(f"there is no such file, nor a folder that holds {stem}.py or __init__.py.")

    if importlib.util.find_spec(module_name):
        _check_version(module_name, version)
        return module_name

    how_to_install = f"Install it with: rl env install {id}"
    if module_name in BUNDLED and owner in ("", "primeintellect"):
        if owner:
            stand_in = f"Tercet's own {package_name} stands in, which is not the same one"
            warn(f"it is not installed, so {stand_in}. {how_to_install}")
        elif version:
            raise InputError("a bundled environment has no version. Remove the key.")
        return f"rl_envs.{module_name}"
    if owner:
        raise InputError(f"it is not installed. {how_to_install}")
    local = [entry.stem for entry in Path("environments").glob("[!._]*")]
    raise InputError(
        f"no file, installed module or bundled environment has this name. {suggest(module_name, BUNDLED + local)}"
    )


def _module_file(path: Path) -> Path | None:
    """Returns the Python file that a path names, or that the folder at that path holds."""
    if path.suffix == ".py":
        candidates = [path]
    else:
        name = path.resolve().name.replace("-", "_")
        candidates = [path / f"{name}.py", path / name / "__init__.py", path / "__init__.py"]
    for candidate in candidates:
        if candidate.is_file():
            return candidate.resolve()
    return None


def _import_file(file: Path) -> ModuleType:
    module_path = file.parent if file.name == "__init__.py" else file
    name = module_path.stem.replace("-", "_")
    if name in sys.modules or name in sys.stdlib_module_names:
        name += "_environment"
    sys.path.append(str(module_path.parent))  # so that it can import its neighbours; last, so that they shadow nothing
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _check_version(name: str, wanted: str | None) -> None:
    if wanted in (None, "latest"):
        return
    versions = (distribution.version for distribution in importlib.metadata.distributions(name=name))
    installed = next(versions, "none")
    if installed != wanted:
        raise InputError(f"version {wanted} is asked for, but the installed version is {installed}. Change either.")


def _check_image(data: bytes) -> None:
    from rl_core.images.decoding import check  # late: another interpreter may have no Pillow, and no use for it

    check(data)
