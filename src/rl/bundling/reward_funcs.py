"""Checks `rl.train`'s reward functions in TRL's style, and makes them the args of an environment."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rl.bundling.bundle import Rows
from rl_core.errors import InputError

RewardFuncs = Callable[..., Any] | Sequence[Callable[..., Any]]


class EnvRecipe(NamedTuple):
    """The bundle calls `env_class` with `env_args` and the datasets."""

    env_class: Callable[..., Any] | None
    env_args: Mapping[str, Any] | None


def with_reward_funcs(
    given: EnvRecipe, functions: RewardFuncs | None, weights: Sequence[float] | None, train_dataset: Rows | None
) -> EnvRecipe:
    if functions is None:
        if weights is not None:
            raise InputError("reward_weights are for reward_funcs. Name those too.")
        return given
    if given.env_class or given.env_args:
        raise InputError("give reward_funcs or env_class, but not both.")
    if train_dataset is None:
        raise InputError('reward_funcs need a train_dataset, with a "prompt" in each row.')
    listed = list(functions) if isinstance(functions, list | tuple) else [functions]
    if not listed or not all(callable(function) and not hasattr(function, "forward") for function in listed):
        raise InputError("reward_funcs must be functions. To use a reward model, call it from one.")
    try:
        weights = [1.0] * len(listed) if weights is None else [float(weight) for weight in weights]
    except (TypeError, ValueError):
        weights = []
    if len(weights) != len(listed) or not all(map(math.isfinite, weights)):
        raise InputError(f"reward_weights must be one finite number for each of the {len(listed)} reward_funcs.")

    from rl import RewardFuncsEnv  # late: verifiers is slow to import

    return EnvRecipe(RewardFuncsEnv, {"reward_funcs": listed, "reward_weights": weights})
