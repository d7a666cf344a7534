"""Describes what to evaluate, and turns a training config into one that evaluates just that."""

from typing import Literal

import msgspec

from rl_core.config import Config
from rl_core.config.evals import Eval, EvalEnv
from rl_core.errors import InputError

DEFAULT_ROLLOUTS_PER_EXAMPLE = 8
MAX_ROLLOUTS_PER_EXAMPLE = 4096


class EvalRequest(msgspec.Struct):
    """The options of `rl eval`."""

    models: tuple[str, ...] = ()  # none means the config's own
    num_examples: int = 32  # -1 means all
    rollouts_per_example: int | None = None  # None means the config's
    base_url: str | None = None
    api_key_var: str = ""
    split: Literal["eval", "train"] = "eval"
    output_dir: str | None = None


def default_rollouts_per_example(config: Config) -> int:
    """Returns the group size that the config states. Otherwise it is more than training's, for a finer score."""
    is_stated = "rollouts_per_example" in config.model_fields_set and config.rollouts_per_example > 1
    return config.rollouts_per_example if is_stated else DEFAULT_ROLLOUTS_PER_EXAMPLE


def config_for_eval(config: Config, request: EvalRequest) -> Config:
    """Returns the config with an [eval] that is just what the request asks for."""
    rollouts = request.rollouts_per_example
    if rollouts is None:
        rollouts = default_rollouts_per_example(config)
    examples_are_valid = request.num_examples == -1 or request.num_examples >= 1
    if not (examples_are_valid and 1 <= rollouts <= MAX_ROLLOUTS_PER_EXAMPLE):
        raise InputError(f"-n must be 1 or more, or -1 for all, and -r from 1 to {MAX_ROLLOUTS_PER_EXAMPLE}.")

    # A verdict is about training, so groups are sampled as in training.
    sampling = config.eval.sampling if config.eval and rollouts == 1 else None
    envs = [EvalEnv(**env.keys_for_eval()) for env in config.env]
    if request.split == "eval":
        _add_held_out_envs(envs, config)
    settings = Eval(num_examples=request.num_examples, rollouts_per_example=rollouts, sampling=sampling, env=envs)
    lora = config.lora.model_copy(update={"enabled": True})  # so that the server's weights stay as they are
    return config.model_copy(update={"eval": settings, "wandb": None, "lora": lora})


def _add_held_out_envs(envs: list[EvalEnv], config: Config) -> None:
    """Appends the environments that the config evaluates on but does not train on."""
    for held_out in config.eval_envs:
        if any(env.source == held_out.source for env in envs):
            continue
        name = held_out.label
        if any(env.label == name for env in envs):
            name += "-held-out"
        envs.append(EvalEnv(**held_out.source, name=name, timeout=held_out.timeout, time_limit=held_out.time_limit))
