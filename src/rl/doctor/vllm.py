"""Installs the vLLM that a config asks for, and refuses one that cannot serve this model on this machine."""

import shutil
import subprocess
import sys
from collections.abc import Callable

import msgspec
from packaging.version import Version

from rl.models.model_info import ModelInfo
from rl.planning.backend import VLLM_FOR_ONE_TILE, needs_newer_vllm
from rl_core import interpreters
from rl_core.config.hardware import Inference
from rl_core.errors import InputError

# This runs in vLLM's interpreter. It does not import vLLM, which takes seconds.
DESCRIBE = """
import importlib.metadata, importlib.util, json, pathlib
name, *_ = importlib.metadata.packages_distributions()["vllm"]
found = importlib.util.find_spec
own_bitsandbytes = pathlib.Path(found("vllm").origin).parent / "model_executor/layers/quantization/bitsandbytes.py"
has_nf4 = bool(found("bitsandbytes") and (found("vllm_bnb_plugin") or own_bitsandbytes.exists()))
print(json.dumps({"name": name, "version": importlib.metadata.version(name), "has_nf4": has_nf4}))
"""
FIRST_TESTED_WITH_IMAGES = "0.29.0"  # 0.19 has no route that takes both token ids and images


class InstalledVllm(msgspec.Struct):
    name: str  # of its distribution
    version: str
    has_nf4: bool

    @property
    def is_gpu_build(self) -> bool:
        """A CPU build has another distribution's name, or "cpu" in its version."""
        return self.name == "vllm" and "cpu" not in self.version


def prepare_vllm(inference: Inference, model: ModelInfo, on_gpu: bool, say: Callable[[str], None]) -> None:
    nf4 = model.setup.nf4
    if nf4 and not on_gpu:
        raise InputError("without a GPU, vLLM cannot run a model in 4 bits. Use --inference.backend embedded.")
    if built := interpreters.for_vllm(inference, nf4):
        if not on_gpu:
            raise InputError("inference.version installs a vLLM that needs a GPU, and this run has none. Remove it.")
        built.build("inference.version", say)

    python = interpreters.vllm_python(inference, nf4)
    installed = _describe(python)
    if not on_gpu and python == sys.executable and installed.is_gpu_build:
        raise InputError(
            "the installed vLLM needs a GPU, and this run has none. Use --inference.backend embedded, "
            "or set inference.python to an interpreter with a CPU build of vLLM."
        )
    if nf4 and not installed.has_nf4:
        raise InputError(
            f"this vLLM needs the package {interpreters.BNB_PLUGIN} for a model in 4 bits. "
            "Start with `uv run --extra nf4 rl`, or set inference.version, or install it yourself."
        )
    if model.setup.sees_images and Version(installed.version) < Version(FIRST_TESTED_WITH_IMAGES):
        raise InputError(
            f"images need vLLM {FIRST_TESTED_WITH_IMAGES} or newer, and this is {installed.version}. "
            "Set inference.version, or use --inference.backend embedded."
        )
    if needs_newer_vllm(model) and Version(installed.version) < Version(VLLM_FOR_ONE_TILE):
        raise InputError(
            f"vLLM {installed.version} crashes on an image that is one tile, as images.processor asks for. "
            f'Set inference.version = "{VLLM_FOR_ONE_TILE}", or use --inference.backend embedded.'
        )


def _describe(python: str) -> InstalledVllm:
    if not shutil.which(python):
        raise InputError(
            f'inference.python = "{python}" is not a program. Name an interpreter, such as VENV/bin/python.'
        )
    done = subprocess.run([python, "-P", "-c", DESCRIBE], capture_output=True, text=True, timeout=120)
    try:
        return msgspec.json.decode(done.stdout.strip().rpartition("\n")[2], type=InstalledVllm)
    except msgspec.DecodeError:
        raise InputError(
            f"{python} has no vLLM. Name one that has in inference.python, or use --inference.backend embedded."
        ) from None
