"""Trains random models with the real command. Each run names its backend, so that no fallback can stand in."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import tomli_w

from rl.services.commands import PYTHON
from rl_checks.testbed import CheckResult, Testbed, expect_below
from rl_core import files

LETTERS = {"id": str(Path(__file__).with_name("letters.py")), "name": "letters"}
TINY_RUN = {
    "max_steps": 4,
    "batch_size": 16,
    "rollouts_per_example": 4,
    "learning_rate": 3e-3,
    "max_seq_len": 128,
    "max_staleness": 0,
    "lora": {"r": 8},
    "sampling": {"max_tokens": 12, "temperature": 0.7},
}
GSM8K_SIZES = {"batch_size": 256, "rollouts_per_example": 8, "max_seq_len": 1280, "sampling": {"max_tokens": 768}}


def mismatch(testbed: Testbed, backend: str, **settings: Any) -> CheckResult:
    """Checks that the sampler and the trainer agree on the logprobs at every step of a short run."""
    dtype = "float32"
    limit = 1e-4
    if backend == "vllm":  # its LoRA kernels take no fp32
        dtype = testbed.dtype_name
        limit = 1e-2
    metrics = _train(testbed, testbed.tiny_model("qwen3").folder, backend, TINY_RUN | {"dtype": dtype} | settings)
    return expect_below(max(row["mismatch_kl"] for row in metrics), limit)


def learns(testbed: Testbed, backend: str) -> CheckResult:
    """Checks that the reward rises in an asynchronous run in 16 bits."""
    settings = TINY_RUN | {
        "dtype": testbed.dtype_name,
        "max_steps": 30,
        "batch_size": 64,
        "max_staleness": 2,
        "learning_rate": 5e-3,
        "sampling": {"max_tokens": 12},
    }
    metrics = _train(testbed, testbed.tiny_model("qwen3").folder, backend, settings)
    rewards = [row["reward/mean"] for row in metrics]
    first = fmean(rewards[:3])
    last = fmean(rewards[-3:])
    return CheckResult(f"reward {first:.2f} to {last:.2f}", passed=last > first + 0.15)


def gsm8k_sized(testbed: Testbed, backend: str) -> CheckResult:
    """Runs three steps at the sizes of configs/gsm8k.toml. A random model never stops, so every reply is long."""
    sizes: dict[str, Any] = GSM8K_SIZES if testbed.on_gpu else TINY_RUN
    env = LETTERS | {"args": {"random_reward": True}}
    metrics = _train(testbed, testbed.full_size_model("Qwen2.5-1.5B"), backend, sizes | {"max_steps": 3, "env": [env]})
    last = metrics[-1]
    text = (
        f"{last['time/train']:.1f} s to train a step of {last['tokens/sampled']:,} sampled tokens, "
        f"{last['time/elapsed']:.0f} s for all three, trainer {last['memory/trainer']:.1f} GiB, "
        f"mismatch_kl {last['mismatch_kl']:.1e}"
    )
    return CheckResult(text, passed=last["mismatch_kl"] < 5e-2 and last["grad_norm"] > 0)


def _train(testbed: Testbed, model: Path, backend: str, settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Runs `rl` with these settings, and returns the metrics of each step."""
    required = ["verifiers", "vllm"] if backend == "vllm" else ["verifiers"]
    if "quantization" in settings:
        required += ["bitsandbytes", "vllm_bnb_plugin"] if backend == "vllm" else ["bitsandbytes"]
    for module in required:
        if not importlib.util.find_spec(module):
            raise ModuleNotFoundError(name=module)
    folder = testbed.new_folder()
    config = {
        "model": str(model),
        "output_dir": str(folder / "run"),
        "device": testbed.device,
        "inference": {"backend": backend},
        "eval": {"num_examples": 0},
        "env": [LETTERS],
    }
    (folder / "config.toml").write_text(tomli_w.dumps(config | settings))
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RL_")}
    process = subprocess.run(
        [*PYTHON, "rl", "@", folder / "config.toml"],
        env=variables | {"PYTHONPATH": os.pathsep.join(sys.path)},  # Tercet may not be installed
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise RuntimeError(f"the run with {json.dumps(settings)} failed:\n{process.stdout}{process.stderr}")
    return list(files.read_rows(folder / "run/metrics.jsonl"))
