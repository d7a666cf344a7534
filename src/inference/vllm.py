"""The command that starts stock vLLM for a run."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from inference import guard
from rl_core.config import Config
from rl_core.launch import Launch
from rl_core.network import tls

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the only ones that --max-lora-rank takes
VLLM_CPU_CACHE_GIB = 2
BESIDE_EXPERTS = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj")
NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")  # model types that overflow, and that vLLM refuses in it
B200 = 10  # its major compute capability

Flags = dict[str, object]  # a switch has the value None, and a flag with several values has a tuple


@dataclass(frozen=True)
class Deployment:
    """What the command depends on, beyond the config and the launch."""

    gpus: int  # of this replica
    capability: tuple[int, int]  # of those GPUs
    memory_share: float  # of each GPU, for the weights and the KV cache
    multimodal: bool
    experts: bool
    recurrent: bool
    eager: bool = False  # without compilation and CUDA graphs


def lora_slots(config: Config) -> int:
    """Every version within the staleness bound, the one arriving, and one that an eval holds on to."""
    return config.max_staleness + 2 + config.may_evaluate


def lora_slot_rank(config: Config) -> int:
    return next(rank for rank in LORA_RANKS if rank >= config.lora.r)


def profiles_memory(config: Config) -> bool:
    """Given a share of the GPU, vLLM measures the memory as it starts, and aborts if a neighbour's use changes."""
    return any(word.replace("_", "-").startswith("--gpu-memory-utilization") for word in config.inference.args)


def command(config: Config, launch: Launch, address: str, deployment: Deployment) -> list[str]:
    url = urlsplit(address)
    flags: Flags = {"--uds": address}
    if url.hostname:
        file = tls.write_server_file(Path(launch.socket_dir), url.hostname)
        flags = {"--host": url.hostname, "--port": url.port, "--ssl-keyfile": file, "--ssl-certfile": file}
    flags |= {
        "--middleware": "tercet_guard.Guard",
        "--model": launch.model_dir,
        "--served-model-name": config.model,
        "--dtype": launch.dtype,
        "--max-model-len": config.max_seq_len,
        "--max-num-seqs": launch.sizes.requests,
        "--seed": config.seed % 2**32,
        # After temperature, top_p and top_k: the distribution that was really sampled.
        "--logprobs-mode": "processed_logprobs",
        "--generation-config": "vllm",
        "--disable-uvicorn-access-log": None,
    }
    if config.lora.enabled:
        flags |= {"--enable-lora": None, "--max-loras": lora_slots(config), "--max-lora-rank": lora_slot_rank(config)}
        if deployment.experts:  # else it would set aside an adapter for every expert
            flags["--lora-target-modules"] = BESIDE_EXPERTS
    flags |= _gpu_flags(config, launch, deployment) if deployment.gpus else _cpu_flags(config)
    if deployment.eager:
        flags["--enforce-eager"] = None
    if deployment.multimodal:
        flags["--language-model-only"] = None
    if config.trust_remote_code:
        flags["--trust-remote-code"] = None

    words = [config.inference.python or sys.executable, "-P", "-m", "vllm.entrypoints.openai.api_server"]
    for flag, value in flags.items():
        values = value if isinstance(value, tuple) else [] if value is None else [value]
        words += [flag, *map(str, values)]
    return words + config.inference.args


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
    if deployment.capability[0] == B200:
        flags["--attention-backend"] = "FLASH_ATTN"
    if deployment.recurrent:
        flags["--gdn-prefill-backend"] = "triton"
    return flags


def _cpu_flags(config: Config) -> Flags:
    flags: Flags = {
        "--enforce-eager": None,
        # On a CPU, vLLM 0.29 crashes when it splits the prompt of a seeded request over two steps.
        "--no-enable-chunked-prefill": None,
        "--max-num-batched-tokens": max(config.max_seq_len, 2048),
    }
    if not config.lora.enabled:
        # It would not pack a tied head again on a reload. Untied, the head is unset until the first one.
        flags["--hf-overrides"] = '{"tie_word_embeddings": false}'
        flags["--model-loader-extra-config"] = '{"enable_weights_track": false}'
    return flags


def variables(config: Config, launch: Launch, gpus: int) -> dict[str, str]:
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if gpus:
        defaults |= {
            "VLLM_WSL2_ENABLE_PIN_MEMORY": "1",  # only WSL2 reads it. Without it, "UVA is not available" there
            "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it needs nvcc, and never serves requests that ask for logprobs
        }
    else:
        defaults |= {"VLLM_CPU_KVCACHE_SPACE": str(VLLM_CPU_CACHE_GIB), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    # The guard alone, since another interpreter must not find our packages.
    (code := Path(launch.socket_dir, "guard")).mkdir(exist_ok=True)
    shutil.copyfile(guard.__file__, code / "tercet_guard.py")
    # vLLM runs tools, such as ninja, that are installed beside its interpreter.
    python = config.inference.python or sys.executable
    tools = os.path.dirname(os.path.abspath(shutil.which(python) or python))
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING" if config.lora.enabled else "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_RPC_BASE_PATH": launch.socket_dir,
        "PATH": os.pathsep.join([tools, os.environ.get("PATH", os.defpath)]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")])),
    }
