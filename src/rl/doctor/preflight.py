"""Checks of the set-up that can fail before anything is started."""

import asyncio
import os
import shutil
import subprocess
import sys
from importlib.metadata import version

from rl.console import RunConsole
from rl.doctor.findings import enforce
from rl.doctor.machine import check_collectives
from rl.models.model_info import ModelInfo
from rl.planning.placement import Placement
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.network.client import InferenceClient, InferenceError

FIND_VLLM = "import importlib.metadata as m; print(*m.packages_distributions().get('vllm', []))"


def check_interpreters(config: Config) -> None:
    for env in [*config.env, *config.eval_envs]:
        if env.python and not shutil.which(os.path.expanduser(env.python)):
            raise InputError(
                f'env "{env.label}": python = "{env.python}" is not a program. Name one such as VENV/bin/python.'
            )


def freezes_experts(model: ModelInfo, placement: Placement) -> bool:
    """vLLM's CPU build packs the experts' weights as it starts, and fails to do so when it reloads them."""
    return model.experts > 1 and placement.backend == "vllm" and placement.replicas > 0 and not placement.inference_gpus


def check_inference(config: Config, placement: Placement, model: ModelInfo) -> None:
    if config.lora.enabled and freezes_experts(model, placement):
        raise InputError(
            "without a GPU, vLLM cannot put adapters on a mixture of experts. Use --inference.backend embedded."
        )
    if config.inference.url and not config.is_sft:
        asyncio.run(_check_attached(config.inference.url, config.max_seq_len))
    elif placement.backend == "vllm" and placement.replicas:
        _check_vllm(config.inference.python, on_gpu=bool(placement.inference_gpus))


async def _check_attached(url: str, max_seq_len: int) -> None:
    async with InferenceClient(url) as client:
        try:
            base = (await client.models())[0]
        except (InferenceError, ValueError, LookupError) as error:
            raise InputError(
                f"inference.url: {error}\nStart the server first. If it needs a key, set VLLM_API_KEY."
            ) from None
    if (limit := base.get("max_model_len") or max_seq_len) < max_seq_len:
        raise InputError(f"the server at {url} takes {limit} tokens, but max_seq_len = {max_seq_len}. Change either.")


def _check_vllm(python: str | None, on_gpu: bool) -> None:
    if python and not shutil.which(python):
        raise InputError(
            f'inference.python = "{python}" is not a program. Name an interpreter, such as VENV/bin/python.'
        )
    python = python or sys.executable
    found = subprocess.run([python, "-P", "-c", FIND_VLLM], capture_output=True, text=True, timeout=120).stdout.split()
    if not found:
        raise InputError(
            f"{python} has no vLLM. Name one that has in inference.python, or use --inference.backend embedded."
        )
    if not on_gpu and python == sys.executable and set(found) == {"vllm"} and "cpu" not in version("vllm"):
        raise InputError(
            "the installed vLLM needs a GPU, and this run has none. Use --inference.backend embedded, "
            "or set inference.python to an interpreter with a CPU build of vLLM."
        )


def announce(placement: Placement, view: RunConsole) -> None:
    """Without a GPU a shortage is a warning: the estimates assume the longest rollouts, and memory may be swapped."""
    if placement.shortage and (placement.trainer_gpus or placement.inference_gpus):
        raise InputError(placement.shortage)
    view.say(placement.describe())
    if text := placement.shortage or placement.caution:
        view.warn(text)
    enforce(check_collectives(placement), view.warn)
