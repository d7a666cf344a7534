"""Finds what is wrong with each field of a set-up, by a run's own validation. It reads no rows, and no network."""

import inspect
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import webencodings
from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from orchestrator.worker.loading import locate
from rl.jobs import home
from rl.models.hub import local_folder
from rl.models.model_info import describe_model
from rl.models.setups import TEMPLATE_SUFFIXES
from rl_core.config import Config
from rl_core.config.keys import dotted
from rl_core.errors import InputError
from rl_core.run.folder import RunFolder

ARGS = "env.0.args"
HUB_NAME = re.compile(r"([\w.-]+/)?[\w.-]+")
SENTENCES = {
    "greater_than": "It must be more than {limit}.",
    "greater_than_equal": "It must be at least {limit}.",
    "less_than": "It must be less than {limit}.",
    "less_than_equal": "It must be at most {limit}.",
    "int_type": "It must be a whole number.",
    "float_type": "It must be a number.",
    "missing": "Fill this in.",
    "string_too_short": "Fill this in.",
    "string_pattern_mismatch": "It must start with http:// or https://.",
}


class Problem(NamedTuple):
    key: str  # of the config, with dots
    text: str  # the page puts `limit` into it, in the field's own unit
    limit: float | None = None


def find_problems(settings: dict[str, Any]) -> list[Problem]:
    problems = list(_problems_in(lambda: Config.model_validate(settings)))
    env = settings["env"][0]
    if env["id"] == "dataset":
        problems += _problems_in_dataset_args(env["args"])
    elif env["id"]:
        try:
            locate(env["id"], None, warn=lambda text: None)
        except InputError as error:
            problems.append(Problem("env.0.id", _as_sentence(str(error))))
    faulty = {problem.key for problem in problems}
    if not faulty & {"max_seq_len", "sampling.max_tokens"}:
        if settings["sampling"]["max_tokens"] >= settings["max_seq_len"]:
            problems.append(Problem("sampling.max_tokens", "It must leave room for the prompt in a rollout's tokens."))
        problems += _problems_in_model("model", settings.get("model", ""), settings["max_seq_len"])
    template = settings.get("chat_template", "")
    if template.endswith(TEMPLATE_SUFFIXES) and not Path(template).expanduser().is_file():
        problems.append(Problem("chat_template", "There is no such file."))
    if "teacher" in settings:
        problems += _problems_in_model("teacher.model", settings["teacher"]["model"], max_seq_len=0)
    return problems


def _problems_in(validate: Callable[[], Any], prefix: str = "") -> Iterator[Problem]:
    try:
        validate()
    except ValidationError as error:
        yield from (_as_problem(detail, prefix) for detail in error.errors())


def _as_problem(detail: ErrorDetails, prefix: str) -> Problem:
    context = detail.get("ctx", {})
    key = dotted([*filter(None, [prefix]), *detail["loc"], *context.get("keys", ())[:1]])
    limit = next((context[name] for name in ("gt", "ge", "lt", "le") if name in context), None)
    reason = re.sub(r"^(Value error,|\w+ = \S+:) |, without quotes$", "", detail["msg"])  # which are a config's words
    return Problem(key, SENTENCES.get(detail["type"]) or _as_sentence(reason), limit)


def _as_sentence(text: str) -> str:
    return text[:1].upper() + text[1:].rstrip(".") + "."


def _problems_in_dataset_args(args: dict[str, Any]) -> Iterator[Problem]:
    from rl_envs._grading.rewards import REWARDS  # late: verifiers is slow to import
    from rl_envs.dataset import load_environment

    for name, parameter in inspect.signature(load_environment).parameters.items():
        if name in args:
            adapter = TypeAdapter(parameter.annotation, config=ConfigDict(strict=True))
            yield from _problems_in(partial(adapter.validate_python, args[name]), f"{ARGS}.{name}")
    if not webencodings.lookup(args.get("encoding", "utf-8")):
        yield Problem(f"{ARGS}.encoding", "There is no such encoding. Usual ones are cp1252, shift_jis and gbk.")
    for name, stated in args["rewards"].items():
        prefix = f"{ARGS}.rewards.{name}"
        settings = dict(stated)
        variable = settings.pop("api_key_var", "")  # a job has the page's secrets, and this process does not
        if variable and not (home.read_secrets().get(variable) or os.environ.get(variable)):
            yield Problem(f"{prefix}.api_key_var", "No secret has this name. Set it under Secrets.")
        yield from _problems_in(partial(REWARDS[name].model_validate, settings), prefix)


def _problems_in_model(key: str, name: str, max_seq_len: int) -> Iterator[Problem]:
    """A model on the Hub is judged only if it has been downloaded."""
    path = Path(name).expanduser()
    if not name or RunFolder(path).is_run or (path / "adapter_config.json").exists():
        return
    folder = local_folder(name)
    if not folder:
        if path.is_dir():
            yield Problem(key, "This folder holds no model in safetensors.")
        elif name.startswith((".", "/", "~")):
            yield Problem(key, "There is no such folder.")
        elif not HUB_NAME.fullmatch(name):
            yield Problem(key, "This is no folder, and a name on the Hub looks like OWNER/NAME.")
        return
    try:
        limit = describe_model(str(folder), 0, to_train=False).context_length
    except InputError as error:
        yield Problem(key, _as_sentence(str(error)))
        return
    if limit and max_seq_len > limit:
        yield Problem("max_seq_len", "This model takes at most {limit}.", limit)
