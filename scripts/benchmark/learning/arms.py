"""An arm is one way to train a task. This module trains one, through the framework's real command."""

import json
import shutil
import sys
import tempfile
from itertools import accumulate
from pathlib import Path

import tomli_w

from benchmark import runs
from benchmark.learning.tasks import TASKS
from rl.models.hub import fetch_folder
from rl_core.config import Config

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TEACHERS = Path("outputs/bench-teachers")  # holds the larger model's final adapter for each task
CURVE_POINTS = 4
MAX_SEQ_LEN = 512
TRL_MICRO_BATCH = 4  # rollouts. About 1,000 tokens suit a CPU best

PLAIN_GRPO = {"batch_size": 128, "rollouts_per_example": 8, "max_staleness": 2}
FIXED_RATES = {f"fixed {rate}": float(rate) for rate in ("1e-5", "1e-4", "3e-4", "1e-3")}
# The settings by which each of Tercet's arms differs from the defaults.
ARMS = {name: PLAIN_GRPO | {"learning_rate": rate} for name, rate in FIXED_RATES.items()} | {
    "auto rate": {"batch_size": 128, "rollouts_per_example": 8},
    "auto rate, small batches": {"batch_size": 32, "rollouts_per_example": 8},
    "auto rate, groups of 4": {"rollouts_per_example": 4},
    "defaults": {},
    "defaults, 360M": {"model": LARGER_MODEL},
    "defaults, nf4": {"quantization": "nf4"},
    "opd": {"loss": {"name": "opd"}},  # its teacher is the result of "defaults, 360M"
    "opsd": {"loss": {"name": "opsd"}, "rollouts_per_example": 1},
}


def measure_base(task_name, data_dir, settings):
    with tempfile.TemporaryDirectory() as folder:
        return {"plain": _plain_reward(settings, None, TASKS[task_name](data_dir, folder))}


def measure_tercet(task_name, data_dir, settings, seed):
    """Trains until the task's rollouts are spent. The curve is from the run's own greedy evals."""
    with tempfile.TemporaryDirectory() as folder:
        task = TASKS[task_name](data_dir, folder)
        output_dir = Path(folder, "run")
        config = _config(task, seed) | settings | {"env": [task.env], "output_dir": str(output_dir)}
        if settings == ARMS["opd"]:
            config["teacher"] = {"model": str(TEACHERS.absolute() / task_name)}
        config["max_steps"] = _steps(task, Config(**config))
        config["eval"] = {"interval": config["max_steps"] // CURVE_POINTS, "num_examples": -1, "eval_base_model": False}
        config_file = Path(folder, "config.toml")
        config_file.write_text(tomli_w.dumps(config))

        rows = runs.watch([*runs.RL, "@", config_file], output_dir / "metrics.jsonl").rows
        evals = [json.loads(line) for line in (output_dir / "evals.jsonl").read_text().splitlines()]
        rewards = {record["step"]: record["reward"] for record in evals}
        rates = [row["learning_rate"] for row in rows]
        if config["model"] == LARGER_MODEL:
            shutil.copytree(output_dir / "final", TEACHERS / task_name, dirs_exist_ok=True)
        return {
            "curve": _curve(rows, rewards),
            "plain": _plain_reward(settings, output_dir / "final", task),
            "rates": [float(f"{rates[step - 1]:.2g}") for step in sorted(rewards)],
        }


def measure_trl(task_name, data_dir, rate, seed, seconds):
    """Trains plain GRPO with TRL, until the task's rollouts are spent or the first step after `seconds` has ended."""
    with tempfile.TemporaryDirectory() as folder:
        task = TASKS[task_name](data_dir, folder)
        train, _ = task.examples()
        if task_name == "sort":
            sys.exit(f'TRL is run only on tasks of one turn, and "{task_name}" has several.')
        config = _config(task, seed) | PLAIN_GRPO | {"learning_rate": rate, "lora": {"r": 32}}
        config |= {"max_steps": task.rollouts // config["batch_size"], "model": str(fetch_folder(SMALL_MODEL))}
        examples = [{"prompt": example["prompt"], "answer": example["answer"]} for example in train]
        job = {"config": config, "reward": task.score.__name__, "micro_batch": TRL_MICRO_BATCH, "seconds": seconds}

        rows = runs.run_trl_job(job, examples, folder).rows
        for row in rows:
            row["tokens/sampled"] = round(row["length/mean"] * config["batch_size"])
        reward = _plain_reward({}, Path(folder, "final"), task)
        return {"curve": _curve(rows, {len(rows): reward}), "plain": reward}


def _steps(task, config):
    """Batches with extra rollouts can be much larger than their stated size. Distillation should need few tokens."""
    steps = task.rollouts // config.batch_size
    if config.rollouts_per_example == 1:
        return steps // 4
    return steps // 2 if config.extra_rollouts else steps


def _config(task, seed):
    sampling = {"max_tokens": task.max_tokens}
    return {"model": SMALL_MODEL, "seed": seed, "device": "cpu", "max_seq_len": MAX_SEQ_LEN, "sampling": sampling}


def _curve(rows, reward_by_step):
    tokens = list(accumulate(row["tokens/sampled"] for row in rows))
    return [
        {"tokens": tokens[step - 1], "seconds": round(rows[step - 1]["since_command"]), "reward": round(reward, 4)}
        for step, reward in sorted(reward_by_step.items())
    ]


def _plain_reward(settings, adapter, task):
    from benchmark.learning.plain import plain_reward  # late: a report needs no torch

    return round(plain_reward(settings.get("model", SMALL_MODEL), "quantization" in settings, adapter, task), 4)
