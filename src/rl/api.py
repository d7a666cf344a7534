"""Defines `rl.train` and `rl.evaluate`, which do from a script or a notebook what `rl submit` and `rl eval` do."""

import json
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

from rl.bundling.bundle import Bundle, Rows
from rl.bundling.modules import Module
from rl.bundling.reward_funcs import EnvRecipe, RewardFuncs, with_reward_funcs
from rl.config_loading import load_or_refuse
from rl.eval.child_process import evaluate_in_child
from rl.eval.request import EvalRequest, default_rollouts_per_example
from rl.jobs.dry_run import dry_run as run_dry
from rl.jobs.run import Run
from rl.jobs.submit import check_names, submit
from rl_core.config import Config
from rl_core.config.evals import Eval
from rl_core.config.sources import ConfigSource, read_file, read_sources
from rl_core.errors import InputError

PathOrName = str | os.PathLike[str]
UNWRITTEN_LOSS = "bundled_loss:bundled_loss"  # `Bundle.write` replaces it


@overload
def train(
    config: PathOrName | Mapping[str, Any] | None = None,
    *,
    model: PathOrName | None = None,
    env_class: Callable[..., Any] | None = None,
    env_args: Mapping[str, Any] | None = None,
    reward_funcs: RewardFuncs | None = None,
    reward_weights: Sequence[float] | None = None,
    train_dataset: Rows | None = None,
    eval_dataset: Rows | None = None,
    name: str | None = None,
    local_modules: Sequence[Module] = (),
    loss: Callable[..., Any] | str | Mapping[str, Any] | None = None,
    dry_run: Literal[False] = False,
    **settings: Any,
) -> Run: ...
@overload
def train(
    config: PathOrName | Mapping[str, Any] | None = None, *, dry_run: Literal[True], **settings: Any
) -> dict[str, Any]: ...
def train(
    config: PathOrName | Mapping[str, Any] | None = None,
    *,
    model: PathOrName | None = None,
    env_class: Callable[..., Any] | None = None,
    env_args: Mapping[str, Any] | None = None,
    reward_funcs: RewardFuncs | None = None,
    reward_weights: Sequence[float] | None = None,
    train_dataset: Rows | None = None,
    eval_dataset: Rows | None = None,
    name: str | None = None,
    local_modules: Sequence[Module] = (),
    loss: Callable[..., Any] | str | Mapping[str, Any] | None = None,
    dry_run: bool = False,
    **settings: Any,
) -> Run | dict[str, Any]:
    """Submits a job, and returns at once. With `dry_run`, it tries the set-up here and now, and returns what it found.

    `config` is a file or its contents, and `settings` are further keys of one, such as `max_steps=10`.
    `env_class` is a verifiers environment's class, or a function that builds one. It is called with `env_args` and the
    datasets. It, `loss`, and what they use from your script or notebook go into the run as source.
    In its place, `reward_funcs` takes functions in TRL's style, which score replies to the datasets' prompts.
    """
    loss_function = loss if callable(loss) else None
    recipe = with_reward_funcs(EnvRecipe(env_class, env_args), reward_funcs, reward_weights, train_dataset)
    bundle = Bundle(*recipe, train_dataset, eval_dataset, local_modules, loss_function)
    # Some defaults depend on whether a loss is named, so a function has a name even before its file is written.
    keywords = settings | {"model": model, "name": name, "loss": UNWRITTEN_LOSS if loss_function else loss}
    resolved = _resolve_config(config, bundle, keywords)
    if bundle.env_name:  # that environment has no file yet
        check_names(resolved.model_copy(update={"env": [], "eval": None}))
    else:
        check_names(resolved)
    if dry_run:
        return run_dry(resolved, bundle.write) | {"bundled": bundle.names}
    return submit(resolved, write_bundle=bundle.write)


def evaluate(
    config: PathOrName | Mapping[str, Any] | None = None,
    *,
    model: PathOrName | Run | None = None,
    env_class: Callable[..., Any] | None = None,
    env_args: Mapping[str, Any] | None = None,
    reward_funcs: RewardFuncs | None = None,
    reward_weights: Sequence[float] | None = None,
    train_dataset: Rows | None = None,
    eval_dataset: Rows | None = None,
    name: str | None = None,
    local_modules: Sequence[Module] = (),
    num_examples: int = 32,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Evaluates as `rl eval` does, and returns a report for each environment once it is done. `model` may be a run."""
    recipe = with_reward_funcs(EnvRecipe(env_class, env_args), reward_funcs, reward_weights, train_dataset)
    bundle = Bundle(*recipe, train_dataset, eval_dataset, local_modules, loss=None)
    if isinstance(model, Run):
        model = model.path
    resolved = _resolve_config(config, bundle, settings | {"model": model, "name": name})
    output_dir = resolved.output_dir if "output_dir" in settings else None  # a file's output_dir is for training
    request = EvalRequest(
        num_examples=int(num_examples),  # it may be one of NumPy's
        rollouts_per_example=default_rollouts_per_example(resolved),
        output_dir=output_dir,
    )
    with tempfile.TemporaryDirectory() as scratch:
        bundled = bundle.write(resolved, Path(scratch, "bundle"))
        return evaluate_in_child(bundled, request, Path(scratch))


def _resolve_config(config: PathOrName | Mapping[str, Any] | None, bundle: Bundle, keywords: dict[str, Any]) -> Config:
    """Merges the file or table, then the RL_* variables, then the keywords. That is the order of the command line."""
    sources = []
    if isinstance(config, str | os.PathLike):
        sources.append(read_file(Path(config).expanduser()))
    elif isinstance(config, Mapping):
        sources.append(_as_source("config", dict(config)))
    sources += read_sources([])  # with no arguments, these are the variables alone

    keywords = {key: value for key, value in keywords.items() if value is not None}
    if bundle.env_name:
        if "env" in keywords:
            raise InputError("give env_class or env, but not both.")
        keywords["env"] = [{"id": bundle.env_name, "name": bundle.env_name}]
    sources.append(_as_source("the keywords", keywords))

    notices: list[str] = []
    resolved = load_or_refuse(sources, warn=notices.append)
    for notice in notices:
        warnings.warn(notice, stacklevel=3)  # at the line that called `train` or `evaluate`
    if bundle.has_eval_data and "eval" not in resolved.model_fields_set:
        resolved.eval = Eval()
    return resolved


def _as_source(name: str, table: Mapping[str, Any]) -> ConfigSource:
    """Copies the table as plain data, with paths as strings."""
    try:
        return ConfigSource(name, json.loads(json.dumps(table, default=os.fspath)))
    except TypeError as error:
        raise InputError(f"{name}: settings must be plain data: {error}.") from None
