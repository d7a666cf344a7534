"""Refuses a set-up that cannot work, before any service is started."""

import asyncio
import os
import shutil
from collections.abc import Callable

from rl.console import RunConsole
from rl.doctor.findings import enforce
from rl.doctor.machine import check_collectives
from rl.doctor.vllm import prepare_vllm
from rl.models.model_info import ModelInfo
from rl.planning.placement import Placement
from rl_core import interpreters
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.network.client import InferenceClient, InferenceError


def prepare_interpreters(config: Config, say: Callable[[str], None]) -> None:
    """Builds those for which the environments state a version of verifiers, and checks those that they name."""
    check_interpreters(config)
    for env in [*config.env, *config.eval_envs]:
        if built := interpreters.for_env(env):
            built.build(f'env "{env.label}"', say)


def check_interpreters(config: Config) -> None:
    for env in [*config.env, *config.eval_envs]:
        if env.python and not shutil.which(os.path.expanduser(env.python)):
            raise InputError(
                f'env "{env.label}": python = "{env.python}" is not a program. Name one such as VENV/bin/python.'
            )


def check_teacher_key(config: Config) -> None:
    variable = config.teacher.client.api_key_var if config.teacher and config.teacher.client else None
    if variable and config.uses_teacher and not os.environ.get(variable):
        raise InputError(f"teacher.client.api_key_var: {variable} is not set. Set it in your shell, or in env_file.")


def freezes_experts(model: ModelInfo, placement: Placement) -> bool:
    """Tells whether the routed experts must stay as they are.

    vLLM's CPU build packs the experts' weights as it starts, and fails to do so when it reloads them.
    """
    return model.experts > 1 and placement.starts_vllm and not placement.inference_gpus


def check_inference(config: Config, placement: Placement, model: ModelInfo, say: Callable[[str], None]) -> None:
    if config.lora.enabled and freezes_experts(model, placement):
        raise InputError(
            "without a GPU, vLLM cannot put adapters on a mixture of experts. Use --inference.backend embedded."
        )
    if config.inference.url and not config.is_sft:
        asyncio.run(_check_attached(config.inference.url, config.max_seq_len))
    elif placement.starts_vllm:
        prepare_vllm(config.inference, model, bool(placement.inference_gpus), say)


async def _check_attached(url: str, max_seq_len: int) -> None:
    async with InferenceClient(url) as client:
        try:
            served_models = await client.models()
            base_model = served_models[0]
        except (InferenceError, ValueError, LookupError) as error:
            raise InputError(
                f"inference.url: {error}\nStart the server first. If it needs a key, set VLLM_API_KEY."
            ) from None
    limit = base_model.get("max_model_len")
    if limit and limit < max_seq_len:
        raise InputError(f"the server at {url} takes {limit} tokens, but max_seq_len = {max_seq_len}. Change either.")


def check_placement(placement: Placement, view: RunConsole) -> None:
    """Shows the placement, and refuses one that does not fit on its GPUs or whose GPUs cannot talk to each other.

    Without a GPU a shortage is a warning: the estimates assume the longest rollouts, and memory may be swapped.
    """
    if placement.shortage and (placement.trainer_gpus or placement.inference_gpus):
        raise InputError(placement.shortage)
    view.say(placement.describe())
    warning = placement.shortage or placement.caution
    if warning:
        view.warn(warning)
    enforce(check_collectives(placement), view.warn)
