"""Chooses the inference backend, and the dtype in which both services compute."""

from typing import Literal

from rl.models.model_info import ModelInfo
from rl.planning.devices import Gpu
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.model.families import NO_FLOAT16
from rl_core.sizes import Dtype

Backend = Literal["vllm", "embedded", "attached"]  # an attached server is one that the user started
VLLM_FOR_ONE_TILE = "0.32.0"


def choose_dtype(config: Config, gpus: list[Gpu], model_type: str = "") -> Dtype:
    overflows_in_float16 = model_type in NO_FLOAT16
    if config.dtype == "float16" and overflows_in_float16:
        raise InputError(f'a {model_type} model overflows in float16. Set dtype = "auto".')
    if config.dtype != "auto":
        return config.dtype
    if not gpus:
        return "float32"
    if all(gpu.has_bf16 for gpu in gpus):
        return "bfloat16"
    return "float32" if overflows_in_float16 else "float16"


def choose_backend(config: Config, gpus: list[Gpu], dtype: Dtype, model: ModelInfo | None = None) -> Backend:
    """Returns the backend that the user asked for. Otherwise it is vLLM, if there are GPUs on which that can run."""
    inference = config.inference
    if inference.url:
        return "attached"
    asked_for_vllm = inference.backend == "vllm" or inference.version or inference.python or inference.args
    if asked_for_vllm:
        if gpus and not _vllm_runs_on(gpus, dtype):
            raise InputError(
                f"on a GPU, vLLM runs only in 16 bits that the GPU has, and this run is in {dtype}. "
                'Set dtype = "auto", or use inference.backend = "embedded".'
            )
        return "vllm"
    if model and needs_newer_vllm(model):
        return "embedded"
    if inference.backend == "auto" and gpus and _vllm_runs_on(gpus, dtype):
        return "vllm"
    return "embedded"


def needs_newer_vllm(model: ModelInfo) -> bool:
    """Before VLLM_FOR_ONE_TILE, vLLM counts no tile in an image that SmolVLM's processor leaves whole, and crashes."""
    settings = model.setup.image_settings
    if settings is None or model.model_type not in ("idefics3", "smolvlm"):
        return False
    match settings:
        case {"do_image_splitting": False}:
            return True
        case {"size": {"longest_edge": int(pixels)}}:
            return pixels <= model.tower.tile_pixels
    return False


def _vllm_runs_on(gpus: list[Gpu], dtype: Dtype) -> bool:
    if dtype == "bfloat16":
        return all(gpu.has_bf16 for gpu in gpus)
    return dtype == "float16"
