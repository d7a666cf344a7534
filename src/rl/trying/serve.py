"""Works out which model and settings a run or a model's name stands for, and serves it."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl.console import RunConsole
from rl.eval.evaluate import find_local_candidate
from rl.jobs.run import Run
from rl.launch.evaluation import run_with_model
from rl.models.find_weights import inherited_split_rule, run_of
from rl.models.model_info import describe_model
from rl_core.config import Config
from rl_core.config.load import apply_env_files, merge_sources, with_secrets
from rl_core.config.sources import ConfigSource
from rl_core.errors import InputError, Interrupted, suggest
from rl_core.launch import EvalTask
from rl_core.run.folder import RunFolder
from rl_core.run.tasks import ServeTask

MIN_CONTEXT = 4096  # training may have needed far fewer tokens than a conversation does
NO_ENVIRONMENT = {"sft": {"data": "none"}, "env": []}  # a config must have one or the other
KEPT_KEYS = {"model", "sampling", "device", "dtype", "env_file", "trust_remote_code", "max_seq_len", "env"}


@dataclass
class Subject:
    """The model that is tried, and the run that it came from, if any."""

    name: str  # of the model, as `find_weights` takes it
    run: RunFolder | None

    @classmethod
    def find(cls, name: str) -> "Subject":
        with suppress(InputError):
            path = Run(name).path
            return cls(str(path), RunFolder(path))
        path = Path(name).expanduser()
        return cls(str(path.absolute()) if path.exists() else name, run_of(path))

    def settings(self, env_name: str | None) -> dict[str, Any]:
        """Returns the part of the run's config that says how to sample. `env_name` is "" for the first, or None."""
        if not self.run:
            return {"model": self.name} | NO_ENVIRONMENT
        config = self.run.read_config()
        settings = config.model_dump(include=KEPT_KEYS, exclude_none=True)
        settings["env_file"] = [path for path in config.env_file if Path(path).exists()]
        settings["inference"] = config.inference.model_dump(include={"backend", "python", "version"}, exclude_none=True)
        settings["eval"] = config.eval.model_dump(include={"sampling"}, exclude_none=True) if config.eval else {}
        if env_name is None or config.is_sft:
            return settings | NO_ENVIRONMENT
        envs = {env.label: env for env in config.env}
        if env_name and env_name not in envs:
            raise InputError(f'the run has no environment "{env_name}". {suggest(env_name, envs)}')
        env = envs[env_name or config.env[0].label].keys_for_eval()
        return settings | {"env": [{key: value for key, value in env.items() if value is not None}]}


def config_for(subject: Subject, env_name: str | None, overrides: Sequence[ConfigSource]) -> Config:
    fixed = ConfigSource("the server", {"eval": {"num_examples": 0}, "max_staleness": 0})
    return merge_sources([ConfigSource("the run", subject.settings(env_name)), *overrides, fixed]).config


def serve(model: str, config: Config, task: ServeTask, widens_context: bool) -> None:
    """Serves until it is interrupted. Its folder is deleted then, and stays if it fails, since it has the logs."""
    apply_env_files(config.env_file)
    config = with_secrets(config)
    console = RunConsole()
    candidate = find_local_candidate(model, config, console)
    changes: dict[str, Any] = {"model": candidate.model_to_serve()}
    if widens_context:
        limit = describe_model(changes["model"], 0, to_train=False).context_length or config.max_seq_len
        changes["max_seq_len"] = min(max(config.max_seq_len, MIN_CONTEXT), limit)
    scratch = tempfile.mkdtemp(prefix="tercet-serve-")
    config = config.model_copy(update=changes | {"output_dir": scratch})
    split_rule = inherited_split_rule([candidate.weights])
    try:
        with suppress(Interrupted, KeyboardInterrupt):
            run_with_model("orchestrator.answering", config, candidate.adapter, EvalTask(), split_rule, console, task)
    except InputError as error:
        shutil.rmtree(scratch)
        raise InputError(error.message) from None
    shutil.rmtree(scratch)
