"""Builds the command and the environment variables that start stock vLLM for a run."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from inference import guard, vllm_main
from rl_core.config import Config
from rl_core.interpreters import vllm_python
from rl_core.launch import Launch
from rl_core.model.families import VLLM_LORA_TARGETS_BESIDE_EXPERTS
from rl_core.model.setup import ModelSetup
from rl_core.network import tls

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the only ones that --max-lora-rank takes
VLLM_CPU_CACHE_GIB = 2
B200_MAJOR_CAPABILITY = 10

Flags = dict[str, object]  # a switch has the value None, and a flag with several values has a tuple


@dataclass(frozen=True)
class Deployment:
    """What a replica's command depends on, beyond the config and the launch."""

    gpus: int  # of this replica
    capability: tuple[int, int]  # the compute capability of those GPUs
    memory_share: float  # of each GPU, for the weights and the KV cache
    multimodal: bool
    experts: bool
    recurrent: bool
    eager: bool = False  # without compilation and CUDA graphs
    scores: bool = False  # whether it is asked for the logprobs of given tokens


class AdapterServing:
    """With LoRA, vLLM loads each version as an adapter, beside the versions that are still in use."""

    enabling_variable = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"  # turns on the routes that load and unload adapters

    def __init__(self, config: Config) -> None:
        self._config = config

    def flags(self, deployment: Deployment) -> Flags:
        flags: Flags = {
            "--enable-lora": None,
            "--max-loras": lora_slots(self._config),
            "--max-lora-rank": lora_slot_rank(self._config),
        }
        if deployment.experts:  # otherwise vLLM would set aside an adapter for every expert
            flags["--lora-target-modules"] = VLLM_LORA_TARGETS_BESIDE_EXPERTS
        elif deployment.scores and not deployment.gpus:
            # By default vLLM has an empty adapter on the head too, and the CPU build crashes in it on prompt_logprobs.
            flags["--lora-target-modules"] = tuple(self._config.lora.target_modules or VLLM_LORA_TARGETS_BESIDE_EXPERTS)
        return flags

    def cpu_flags(self) -> Flags:
        return {}


class FullWeightServing:
    """In a full fine-tune, vLLM pauses and reloads all of its weights for each version."""

    enabling_variable = "VLLM_SERVER_DEV_MODE"  # turns on the routes that pause the server and reload its weights

    def flags(self, deployment: Deployment) -> Flags:
        return {}

    def cpu_flags(self) -> Flags:
        # The CPU build would not pack a tied head again on a reload. Untied, the head is unset until the first reload.
        return {
            "--hf-overrides": '{"tie_word_embeddings": false}',
            "--model-loader-extra-config": '{"enable_weights_track": false}',
        }


def _serving_mode(config: Config) -> AdapterServing | FullWeightServing:
    return AdapterServing(config) if config.lora.enabled else FullWeightServing()


def lora_slots(config: Config) -> int:
    """Returns how many adapters a server must be able to hold at once."""
    within_staleness_bound = config.max_staleness + 1
    arriving = 1
    held_by_an_eval = 1 if config.may_evaluate else 0
    return within_staleness_bound + arriving + held_by_an_eval


def lora_slot_rank(config: Config) -> int:
    """Returns the smallest rank that vLLM offers and that holds the run's adapters."""
    return next(rank for rank in LORA_RANKS if rank >= config.lora.r)


def profiles_memory(config: Config) -> bool:
    """Tells whether the user gave vLLM a share of the GPU.

    vLLM then measures the memory as it starts, and aborts if a neighbour's use changes meanwhile.
    """
    return any(word.replace("_", "-").startswith("--gpu-memory-utilization") for word in config.inference.args)


def command(config: Config, launch: Launch, address: str, deployment: Deployment) -> list[str]:
    """Returns the command of one replica. The user's arguments come last, so they override ours."""
    mode = _serving_mode(config.synchronous() if launch.sizes.takes_turns else config)
    flags = _address_flags(address, launch.socket_dir)
    flags |= {
        "--middleware": "tercet_guard.Guard",
        "--model": launch.model_dir,
        "--served-model-name": config.model,
        "--dtype": launch.dtype,
        "--max-model-len": config.max_seq_len,
        "--max-num-seqs": launch.sizes.requests,
        "--seed": config.seed % 2**32,
        # These come after temperature, top_p and top_k, so they are of the distribution that was really sampled.
        "--logprobs-mode": "processed_logprobs",
        "--generation-config": "vllm",
        "--disable-uvicorn-access-log": None,
    }
    flags |= mode.flags(deployment)
    if deployment.gpus:
        flags |= _gpu_flags(config, launch, deployment)
    else:
        flags |= _cpu_flags(config) | mode.cpu_flags()
    if deployment.eager:
        flags["--enforce-eager"] = None
    if launch.sizes.takes_turns:
        flags["--enable-sleep-mode"] = None
    flags |= _setup_flags(launch.setup, deployment)
    if config.trust_remote_code:
        flags["--trust-remote-code"] = None

    program = [vllm_python(config.inference, launch.setup.nf4), "-P", "-m", "tercet_vllm"]
    return program + _as_arguments(flags) + config.inference.args


def _setup_flags(setup: ModelSetup, deployment: Deployment) -> Flags:
    flags: Flags = {}
    if setup.nf4:
        flags["--quantization"] = "bitsandbytes"
    if setup.sees_images:
        flags["--limit-mm-per-prompt"] = '{"video": 0}'
        flags["--mm-processor-kwargs"] = json.dumps(setup.image_settings)
        flags["--skip-mm-profiling"] = None  # it would encode a far larger image than max_seq_len has room for
    elif deployment.multimodal:
        flags["--language-model-only"] = None
    return flags


def _address_flags(address: str, socket_dir: str) -> Flags:
    url = urlsplit(address)
    if not url.hostname:
        return {"--uds": address}
    key_and_certificate = tls.write_server_file(Path(socket_dir), url.hostname)
    return {
        "--host": url.hostname,
        "--port": url.port,
        "--ssl-keyfile": key_and_certificate,
        "--ssl-certfile": key_and_certificate,
    }


def _gpu_flags(config: Config, launch: Launch, deployment: Deployment) -> Flags:
    flags: Flags = {
        "--tensor-parallel-size": deployment.gpus,
        "--hf-overrides": '{"head_dtype": "float32"}',  # as in the trainer
    }
    if not profiles_memory(config):
        # With the KV cache's size stated, the trainer can start beside vLLM. The share must only be free at the start.
        flags["--kv-cache-memory-bytes"] = launch.sizes.cache_bytes
        flags["--gpu-memory-utilization"] = f"{max(deployment.memory_share, 0.001):.3f}"
    # In these two cases vLLM would choose FlashInfer, which compiles its kernels with nvcc. Few machines have that.
    major_capability, _ = deployment.capability
    if major_capability == B200_MAJOR_CAPABILITY:
        flags["--attention-backend"] = "FLASH_ATTN"
    if deployment.recurrent:
        flags["--gdn-prefill-backend"] = "triton"
    return flags


def _cpu_flags(config: Config) -> Flags:
    return {
        "--enforce-eager": None,
        # On a CPU, vLLM 0.29 crashes when it splits the prompt of a seeded request over two steps.
        "--no-enable-chunked-prefill": None,
        "--max-num-batched-tokens": max(config.max_seq_len, 2048),
    }


def _as_arguments(flags: Flags) -> list[str]:
    arguments = []
    for flag, value in flags.items():
        arguments.append(flag)
        if isinstance(value, tuple):
            arguments.extend(str(item) for item in value)
        elif value is not None:
            arguments.append(str(value))
    return arguments


def variables(config: Config, launch: Launch, gpus: int) -> dict[str, str]:
    """Returns the environment variables of one replica, and copies the guard to where they point."""
    overridable = {name: os.environ.get(name, value) for name, value in _default_variables(gpus).items()}

    python_path = [str(_install_guard(launch.socket_dir))]
    if os.environ.get("PYTHONPATH"):
        python_path.append(os.environ["PYTHONPATH"])

    # vLLM runs tools, such as ninja, that are installed beside its interpreter.
    python = vllm_python(config.inference, launch.setup.nf4)
    tools_folder = os.path.dirname(os.path.abspath(shutil.which(python) or python))

    return overridable | {
        **({"VLLM_SERVER_DEV_MODE": "1"} if launch.sizes.takes_turns else {}),  # turns on the routes for sleep
        _serving_mode(config).enabling_variable: "1",
        "VLLM_RPC_BASE_PATH": launch.socket_dir,
        "PATH": os.pathsep.join([tools_folder, os.environ.get("PATH", os.defpath)]),
        "PYTHONPATH": os.pathsep.join(python_path),
    }


def _default_variables(gpus: int) -> dict[str, str]:
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if not gpus:
        return defaults | {"VLLM_CPU_KVCACHE_SPACE": str(VLLM_CPU_CACHE_GIB), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return defaults | {
        "VLLM_WSL2_ENABLE_PIN_MEMORY": "1",  # only WSL2 reads it. Without it, "UVA is not available" there
        "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it needs nvcc, and never serves requests that ask for logprobs
    }


def _install_guard(socket_dir: str) -> Path:
    """Returns a folder with the guard and the main module alone: another interpreter must not find our packages."""
    folder = Path(socket_dir, "guard")
    folder.mkdir(exist_ok=True)
    shutil.copyfile(guard.__file__, folder / "tercet_guard.py")
    shutil.copyfile(vllm_main.__file__, folder / "tercet_vllm.py")
    return folder
