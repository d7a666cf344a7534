"""The command that starts stock vLLM for a run."""

import os
import shutil
import sys
from pathlib import Path
from urllib.parse import urlsplit

from inference import guard
from rl_core.config import Config
from rl_core.service import Launch

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the only ones that --max-lora-rank takes
VLLM_CPU_CACHE_GIB = 2
BESIDE_EXPERTS = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj")


def command(
    config: Config, launch: Launch, address: str, gpus: int, memory_share: float, multimodal: bool, experts: bool
) -> list[str]:
    url = urlsplit(address)
    flags: dict[str, object] = {"--host": url.hostname, "--port": url.port} if url.scheme else {"--uds": address}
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
    }
    switches = ["--disable-uvicorn-access-log"]
    if config.lora.enabled:
        # Every version within the staleness bound, and the one arriving. With fewer, new requests wait for old ones.
        flags["--max-loras"] = config.max_staleness + 2 + bool(config.eval_envs)  # an eval holds on to one more
        flags["--max-lora-rank"] = next(rank for rank in LORA_RANKS if rank >= config.lora.r)
        # Else it would set aside an adapter for every expert.
        switches += [*["--lora-target-modules", *BESIDE_EXPERTS] * experts, "--enable-lora"]
    if gpus:
        flags["--tensor-parallel-size"] = gpus
        flags["--gpu-memory-utilization"] = f"{memory_share:.3f}"
        flags["--hf-overrides"] = '{"head_dtype": "float32"}'  # as in the trainer
    else:
        # On a CPU, vLLM 0.29 crashes when it splits the prompt of a seeded request over two steps.
        switches += ["--enforce-eager", "--no-enable-chunked-prefill"]
        flags["--max-num-batched-tokens"] = max(config.max_seq_len, 2048)
        if not config.lora.enabled:
            # It would not pack a tied head again on a reload. Untied, the head is unset until the first one.
            flags["--hf-overrides"] = '{"tie_word_embeddings": false}'
            flags["--model-loader-extra-config"] = '{"enable_weights_track": false}'
    if multimodal:
        switches.append("--language-model-only")
    if config.trust_remote_code:
        switches.append("--trust-remote-code")
    words = [str(word) for pair in flags.items() for word in pair]
    python = config.inference.python or sys.executable
    return [python, "-P", "-m", "vllm.entrypoints.openai.api_server", *words, *switches, *config.inference.args]


def variables(config: Config, launch: Launch, gpus: int) -> dict[str, str]:
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if not gpus:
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
