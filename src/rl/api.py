"""`rl.train` and `rl.evaluate`."""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

from rl.bundling.bundle import Bundle, Rows
from rl.bundling.modules import Module
from rl.jobs import dry_run as dry_running
from rl.jobs import home
from rl.jobs import submit as jobs
from rl.jobs.run import Run
from rl_core.config import Config
from rl_core.config.load import merge_sources
from rl_core.config.schema import Eval
from rl_core.config.sources import ConfigSource, read_file, read_sources
from rl_core.errors import InputError, RunError

Place = str | os.PathLike[str]


@overload
def train(
    config: Place | Mapping[str, Any] | None = None,
    *,
    model: Place | None = None,
    env_class: Callable[..., Any] | None = None,
    env_args: Mapping[str, Any] | None = None,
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
    config: Place | Mapping[str, Any] | None = None, *, dry_run: Literal[True], **settings: Any
) -> dict[str, Any]: ...
def train(
    config: Place | Mapping[str, Any] | None = None,
    *,
    model: Place | None = None,
    env_class: Callable[..., Any] | None = None,
    env_args: Mapping[str, Any] | None = None,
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
    """
    function = loss if callable(loss) else None
    bundle = Bundle(env_class, env_args, train_dataset, eval_dataset, local_modules, function)
    resolved = _resolve(config, bundle, settings | {"model": model, "name": name, "loss": None if function else loss})
    jobs.check_names(resolved.model_copy(update={"env": [], "eval": None}) if bundle.env_name else resolved)
    if dry_run:
        return dry_running.dry_run(resolved, bundle.write) | {"bundled": bundle.names}
    return jobs.submit(resolved, write_bundle=bundle.write)


def evaluate(
    config: Place | Mapping[str, Any] | None = None,
    *,
    model: Place | Run | None = None,
    env_class: Callable[..., Any] | None = None,
    env_args: Mapping[str, Any] | None = None,
    train_dataset: Rows | None = None,
    eval_dataset: Rows | None = None,
    name: str | None = None,
    local_modules: Sequence[Module] = (),
    num_examples: int = 32,
    **settings: Any,
) -> list[dict[str, Any]]:
    """As `rl eval`, here and now. Returns a report for each environment. `model` may be a run."""
    bundle = Bundle(env_class, env_args, train_dataset, eval_dataset, local_modules, None)
    resolved = _resolve(
        config, bundle, settings | {"model": model.path if isinstance(model, Run) else model, "name": name}
    )
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "config.toml")
        file.write_text(bundle.write(resolved, Path(scratch, "bundle")).to_toml(), encoding="utf-8")
        flags = ["--json", f"-n={num_examples}", *[f"--output-dir={resolved.output_dir}"] * ("output_dir" in settings)]
        command = [sys.executable, "-P", "-m", "rl", "eval", "@", str(file), *flags]
        done = subprocess.run(
            command,
            env=home.variables_with_secrets(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    if not done.stdout:  # a broken environment still has its report
        raise (InputError if done.returncode == 2 else RunError)(done.stderr.rpartition("\nerror: ")[2].strip())
    return json.loads(done.stdout)


def _resolve(config: Place | Mapping[str, Any] | None, bundle: Bundle, settings: dict[str, Any]) -> Config:
    """A file or table first, then RL_* variables, then keywords: the order of the command line."""

    def source(title: str, table: Mapping[str, Any]) -> ConfigSource:
        try:
            return ConfigSource(title, json.loads(json.dumps(table, default=os.fspath)))
        except TypeError as error:
            raise InputError(f"{title}: settings must be plain data: {error}.") from None

    first = [read_file(Path(config).expanduser())] if isinstance(config, str | os.PathLike) else []
    first += [source("config", dict(config))] if isinstance(config, Mapping) else []
    given = {key: value for key, value in settings.items() if value is not None}
    if bundle.env_name and "env" in given:
        raise InputError("give env_class or env, but not both.")
    given |= {"env": [{"id": bundle.env_name, "name": bundle.env_name}]} if bundle.env_name else {}
    loaded = merge_sources([*first, *read_sources([]), source("the keywords", given)])
    if loaded.blockers:
        raise InputError("\n".join(loaded.blockers))
    for notice in loaded.notices:
        warnings.warn(notice, stacklevel=3)
    if bundle.has_eval_data and "eval" not in loaded.config.model_fields_set:
        loaded.config.eval = Eval()
    return loaded.config
