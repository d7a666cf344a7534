"""Runs the real `rl` command, and reads what it wrote."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import tomli_w

ROOT = Path(__file__).parents[2]
TASK = str(Path(__file__).with_name("task.py"))
COMMAND = [sys.executable, "-P", "-m", "rl"]
WITHOUT_GPU = {"CUDA_VISIBLE_DEVICES": ""}
VLLMS_MARK = "(APIServer pid="  # with which its server begins each line of its log


def rl(*arguments, status=0, cwd=None, variables=WITHOUT_GPU, command=COMMAND):
    words = [*command, *map(str, arguments)]
    done = subprocess.run(words, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def write_config(folder, model, task=None, **settings):
    """A short run of support/task.py, into folder/run. Returns the arguments that name it."""
    config = {
        "model": str(model),
        "output_dir": str(folder / "run"),
        "max_steps": 4,
        "batch_size": 16,
        "rollouts_per_example": 4,
        "learning_rate": 3e-3,
        "max_seq_len": 128,
        "max_staleness": 0,
        "lora": {"r": 8},
        "eval": {"num_examples": 0},  # a baseline would use up the rollouts that task.py counts
        "env": [{"id": TASK, "name": "task", "args": task or {}}],
    }
    sampling = {"max_tokens": 12} | settings.pop("sampling", {})
    (folder / "config.toml").write_text(tomli_w.dumps(config | settings | {"sampling": sampling}))
    return "@", folder / "config.toml"


def assert_engines_agree(metrics):
    """In fp32. mismatch_kl is null for a batch with nothing to compute, but also if it is NaN."""
    computed = [row for row in metrics if row["tokens/computed"]]
    assert computed
    assert all(row["mismatch_kl"] is not None and row["mismatch_kl"] < 1e-4 for row in computed)
    assert not any(row["rollouts/errors"] for row in metrics)


def assert_vllm_sampled(run):
    assert VLLMS_MARK in (run / "logs/inference.log").read_text()
    assert "goes on with" not in (run / "logs/events.jsonl").read_text()


def rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def turns_of(rollout):
    return [SimpleNamespace(**turn) for turn in rollout["turns"]]


def env(file, name=None, **args):
    """An [[env]] entry for a file in support/envs."""
    return {"id": str(Path(__file__).parent / "envs" / f"{file}.py"), "name": name or file, "args": args}
