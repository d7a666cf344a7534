"""Trains with TRL's GRPOTrainer as a job file says, and appends a row to metrics.jsonl beside it for each step."""

import json
import math
import sys
import time
from pathlib import Path

import task
from learning import scorers
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

JOB_FILE = Path(sys.argv[1])
JOB = json.loads(JOB_FILE.read_text())
CONFIG = JOB["config"]


class MetricsCallback(TrainerCallback):
    """This writes TRL's metrics under Tercet's names."""

    def on_train_begin(self, *_, **__):
        self.began = time.monotonic()

    def on_log(self, args, state, control, logs, **_):
        if "reward" in logs:
            row = {"reward/mean": logs["reward"], "length/mean": logs["completions/mean_length"]}
            with JOB_FILE.with_name("metrics.jsonl").open("a") as file:
                print(json.dumps(row | {"time/elapsed": time.monotonic() - self.began}), file=file)

    def on_step_end(self, args, state, control, **_):
        if time.monotonic() - self.began > JOB.get("seconds", math.inf):
            control.should_training_stop = True


def reward(completions, answer, **_):
    pairs = zip(completions, answer, strict=True)
    if hasattr(scorers, JOB["reward"]):
        score = getattr(scorers, JOB["reward"])
        return [score([completion[-1]["content"]], {"answer": right}) for completion, right in pairs]
    score = getattr(task, JOB["reward"])
    return [score(completion, right) for completion, right in pairs]


settings = GRPOConfig(
    output_dir=str(JOB_FILE.parent),
    seed=CONFIG["seed"],
    max_steps=CONFIG["max_steps"],
    num_generations=CONFIG["rollouts_per_example"],
    max_completion_length=CONFIG["sampling"]["max_tokens"],
    learning_rate=CONFIG["learning_rate"],
    lr_scheduler_type="constant",
    per_device_train_batch_size=JOB["micro_batch"],
    gradient_accumulation_steps=CONFIG["batch_size"] // JOB["micro_batch"],
    model_init_kwargs={"dtype": "float32"},
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
trainer = GRPOTrainer(
    CONFIG["model"],
    reward,
    settings,
    task.read_examples(JOB["examples"]),
    peft_config=LoraConfig(task_type="CAUSAL_LM", r=CONFIG["lora"]["r"], lora_alpha=32, target_modules="all-linear"),
    callbacks=[MetricsCallback()],
)
trainer.train()
trainer.save_model(JOB_FILE.with_name("final"))
