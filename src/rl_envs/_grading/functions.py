"""A `dataset` environment's reward may be the user's own function, named as "file.py:function" or "module:function"."""

import hashlib
import importlib.util
import json
import math
import pkgutil
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from rl_envs._data.examples import ROW
from rl_envs._reward_funcs import RewardFunc, check_parameters, distinct_names, for_rubric


def read_weights(settings_by_name: dict[str, Any]) -> dict[str, float]:
    weights = {}
    for name, settings in settings_by_name.items():
        weight = settings["weight"] if isinstance(settings, dict) and settings.keys() == {"weight"} else settings
        if type(weight) not in (int, float) or not math.isfinite(weight):
            raise ValueError(f'rewards: "{name}" takes a number, which is its weight.')
        weights[name] = float(weight)
    return weights


def load_for_rubric(names: list[str], taken_names: list[str], example: dict[str, Any]) -> list[RewardFunc]:
    """Loads the functions, and checks their parameters against an example's columns."""
    metric_names = distinct_names(taken_names + [name.rpartition(":")[2] for name in names])[len(taken_names) :]
    functions = []
    for name, metric_name in zip(names, metric_names, strict=True):
        function = _load_function(name)
        check_parameters(function, json.loads(example[ROW]))
        functions.append(for_rubric(function, metric_name))
    return functions


def _load_function(name: str) -> RewardFunc:
    location, _, function_name = name.rpartition(":")
    if Path(f"{location}.py").is_file():
        location += ".py"
    if not location.endswith(".py"):
        return pkgutil.resolve_name(name)
    path = Path(location).expanduser().resolve()
    if not path.is_file():
        raise ValueError(f"rewards: there is no file {path}.")
    function = getattr(_import_file(path), function_name, None)
    if not callable(function):
        raise ValueError(f'rewards: {location} defines no function "{function_name}".')
    return function


@cache
def _import_file(path: Path) -> ModuleType:
    name = "reward_file_" + hashlib.sha256(bytes(path)).hexdigest()[:8]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import its neighbours
    spec.loader.exec_module(module)
    return module
