"""Whole runs of the real command, on random weights. They name their engine, so that no other stands in."""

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
from rl_checks.bench import Bench, Result, under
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


def mismatch(bench: Bench, backend: str, **settings: Any) -> Result:
    # vLLM's LoRA kernels take no fp32.
    dtype, limit = (bench.dtype_name, 1e-2) if backend == "vllm" else ("float32", 1e-4)
    metrics = _train(bench, bench.tiny("qwen3")[0], backend, TINY_RUN | {"dtype": dtype} | settings)
    return under(max(row["mismatch_kl"] for row in metrics), limit)


def learns(bench: Bench, backend: str) -> Result:
    settings = {"dtype": bench.dtype_name, "max_steps": 30, "batch_size": 64, "max_staleness": 2, "learning_rate": 5e-3}
    metrics = _train(bench, bench.tiny("qwen3")[0], backend, TINY_RUN | settings | {"sampling": {"max_tokens": 12}})
    first, last = (fmean(row["reward/mean"] for row in part) for part in (metrics[:3], metrics[-3:]))
    return Result(f"reward {first:.2f} to {last:.2f}", last > first + 0.15)


def gsm8k_sized(bench: Bench, backend: str) -> Result:
    """Three steps at the sizes of configs/gsm8k.toml. A random model never stops, so every reply is of full length."""
    settings: dict[str, Any] = GSM8K_SIZES if bench.on_gpu else TINY_RUN
    settings = settings | {"max_steps": 3, "env": [LETTERS | {"args": {"random_reward": True}}]}
    last = _train(bench, bench.full_size("Qwen2.5-1.5B"), backend, settings)[-1]
    text = (
        f"{last['time/train']:.1f} s to train a step of {last['tokens/sampled']:,} sampled tokens, "
        f"{last['time/elapsed']:.0f} s for all three, trainer {last['memory/trainer']:.1f} GiB, "
        f"mismatch_kl {last['mismatch_kl']:.1e}"
    )
    return Result(text, last["mismatch_kl"] < 5e-2 and last["grad_norm"] > 0)


def _train(bench: Bench, model: Path, backend: str, settings: dict[str, Any]) -> list[dict[str, Any]]:
    for module in ["verifiers", "vllm"] if backend == "vllm" else ["verifiers"]:
        if not importlib.util.find_spec(module):
            raise ModuleNotFoundError(name=module)
    folder = bench.new_folder()
    config = {
        "model": str(model),
        "output_dir": str(folder / "run"),
        "device": bench.device,
        "inference": {"backend": backend},
        "eval": {"num_examples": 0},
        "env": [LETTERS],
    }
    (folder / "config.toml").write_text(tomli_w.dumps(config | settings))
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RL_")}
    done = subprocess.run(
        [*PYTHON, "rl", "@", folder / "config.toml"],
        env=variables | {"PYTHONPATH": os.pathsep.join(sys.path)},  # Tercet may not be installed
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"the run with {json.dumps(settings)} failed:\n{done.stdout}{done.stderr}")
    return list(files.read_rows(folder / "run/metrics.jsonl"))
