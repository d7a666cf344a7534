"""The command that starts stock vLLM for a run."""

import sys

from rl_core.config import Config
from rl_core.service import Launch

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the only ones that --max-lora-rank takes
VLLM_CPU_CACHE_GIB = 2


def command(config: Config, launch: Launch, gpus: int, memory_share: float, multimodal: bool) -> list[str]:
    flags = {
        "--model": launch.model_dir,
        "--served-model-name": config.model,
        "--uds": launch.inference_address,
        "--dtype": launch.dtype,
        "--max-model-len": config.max_seq_len,
        "--max-num-seqs": launch.sizes.requests,
        "--seed": config.seed % 2**32,
        # After temperature, top_p and top_k: the distribution that was really sampled.
        "--logprobs-mode": "processed_logprobs",
        "--generation-config": "vllm",
        # Every version within the staleness bound, and the one arriving. With fewer, new requests wait for old ones.
        "--max-loras": config.max_staleness + 2 + bool(config.eval_envs),  # an eval holds on to one more
        "--max-lora-rank": next(rank for rank in LORA_RANKS if rank >= config.lora.r),
    }
    switches = ["--enable-lora", "--disable-uvicorn-access-log"]
    if gpus:
        flags["--tensor-parallel-size"] = gpus
        flags["--gpu-memory-utilization"] = f"{memory_share:.3f}"
        flags["--hf-overrides"] = '{"head_dtype": "float32"}'  # as in the trainer
    else:
        # On a CPU, vLLM 0.29 crashes when it splits the prompt of a seeded request over two steps.
        switches += ["--enforce-eager", "--no-enable-chunked-prefill"]
        flags["--max-num-batched-tokens"] = max(config.max_seq_len, 2048)
    if multimodal:
        switches.append("--language-model-only")
    if config.trust_remote_code:
        switches.append("--trust-remote-code")
    words = [str(word) for pair in flags.items() for word in pair]
    python = config.inference.python or sys.executable
    return [python, "-P", "-m", "vllm.entrypoints.openai.api_server", *words, *switches, *config.inference.args]


def variables(gpus: int) -> dict[str, str]:
    """Defaults for vLLM's environment. The user's own variables win."""
    common = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    on_cpu = {"VLLM_CPU_KVCACHE_SPACE": str(VLLM_CPU_CACHE_GIB), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return common if gpus else common | on_cpu
