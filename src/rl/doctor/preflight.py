"""Refuses a set-up that cannot work, before any service is started."""

import asyncio
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version

from rl.console import RunConsole
from rl.doctor.findings import enforce
from rl.doctor.machine import check_collectives
from rl.models.model_info import ModelInfo
from rl.planning.placement import Placement
from rl_core import interpreters
from rl_core.config import Config
from rl_core.config.hardware import Inference
from rl_core.errors import InputError
from rl_core.network.client import InferenceClient, InferenceError

PRINT_VLLM_DISTRIBUTIONS = "import importlib.metadata as m; print(*m.packages_distributions().get('vllm', []))"
# Older versions of vLLM have it within. Finding it there must not import vLLM, which takes seconds.
FIND_BITSANDBYTES = """
import importlib.util as u, pathlib
own = pathlib.Path(u.find_spec("vllm").origin).parent / "model_executor/layers/quantization/bitsandbytes.py"
assert u.find_spec("bitsandbytes") and (u.find_spec("vllm_bnb_plugin") or own.exists())
"""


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
        _check_vllm(config.inference, bool(placement.inference_gpus), model.setup.nf4, say)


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


def _check_vllm(inference: Inference, on_gpu: bool, nf4: bool, say: Callable[[str], None]) -> None:
    if inference.python and not shutil.which(inference.python):
        raise InputError(
            f'inference.python = "{inference.python}" is not a program. Name an interpreter, such as VENV/bin/python.'
        )
    if built := interpreters.for_vllm(inference, nf4):
        if not on_gpu:
            raise InputError("inference.version installs a vLLM that needs a GPU, and this run has none. Remove it.")
        built.build("inference.version", say)
    if nf4 and not on_gpu:
        raise InputError("without a GPU, vLLM cannot run a model in 4 bits. Use --inference.backend embedded.")
    python = interpreters.vllm_python(inference, nf4)
    command = [python, "-P", "-c", PRINT_VLLM_DISTRIBUTIONS]
    distributions = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout.split()
    if not distributions:
        raise InputError(
            f"{python} has no vLLM. Name one that has in inference.python, or use --inference.backend embedded."
        )
    if not on_gpu and python == sys.executable and _is_gpu_build(distributions):
        raise InputError(
            "the installed vLLM needs a GPU, and this run has none. Use --inference.backend embedded, "
            "or set inference.python to an interpreter with a CPU build of vLLM."
        )
    if nf4 and subprocess.run([python, "-P", "-c", FIND_BITSANDBYTES], capture_output=True, timeout=120).returncode:
        raise InputError(
            f"this vLLM needs the package {interpreters.BNB_PLUGIN} for a model in 4 bits. "
            "Start with `uv run --extra nf4 rl`, or set inference.version, or install it yourself."
        )


def _is_gpu_build(distributions: list[str]) -> bool:
    """Judges this interpreter's vLLM. A CPU build has another distribution's name, or "cpu" in its version."""
    return set(distributions) == {"vllm"} and "cpu" not in version("vllm")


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
