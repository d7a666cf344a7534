"""The README of an export."""

import json
from pathlib import Path

from rl_core.config import Config
from rl_core.run import history
from rl_core.run.folder import RunFolder
from rl_core.run.history import EvalRecord

CARD = """---
library_name: {library}
{base_field}tags:
- tercet
- {tag}
---

# {title}

{what} `{base}`, trained with Tercet for {step} steps of {method}.
The base model's licence applies.

| Setting | Value |
|---|---|
{rows}

```python
from {library} import {loader}

model = {loader}.from_pretrained("THIS_FOLDER")
```
"""


def model_card(run: RunFolder, config: Config, step: int, merged: bool) -> str:
    """It may be published, so it has no path of this machine and no argument of an environment."""

    def public(name: str) -> str:
        return Path(name).name if name.startswith(("/", "~", ".")) or Path(name).exists() else name

    base = public(config.model)
    data = public(config.sft.data) if config.sft and config.is_sft else ""
    groups = f"{config.groups_per_batch} groups of {config.rollouts_per_example} rollouts"
    settings = {
        "Trained on": data or ", ".join(public(env.label) for env in config.env),
        "Loss": "cross-entropy" if data else public(config.loss.name),
        "LoRA": f"rank {config.lora.r}, alpha {config.lora.alpha:g}" if config.lora.enabled else "none",
        "Learning rate": f"{config.learning_rate:g}",
        "Batch": f"{config.batch_size} examples" if data else groups,
    } | {f"Eval reward on {public(each.env)}, step {each.step}": _score(each) for each in _comparable_evals(run, step)}
    return CARD.format(
        library="transformers" if merged else "peft",
        base_field=f"base_model: {json.dumps(base)}\n" if "/" in base else "",
        title=_cell(config.name or f"{base.rpartition('/')[2]}, trained on {settings['Trained on']}"),
        what="A fine-tune of" if merged else "A LoRA adapter for",
        base=base.replace("`", ""),
        step=step,
        tag="sft" if data else "reinforcement-learning",
        method="supervised fine-tuning" if data else "reinforcement learning",
        rows="\n".join(f"| {_cell(name)} | {_cell(value)} |" for name, value in settings.items()),
        loader="AutoModelForCausalLM" if merged else "AutoPeftModelForCausalLM",
    )


def _comparable_evals(run: RunFolder, step: int) -> list[EvalRecord]:
    """Returns the evals of this step, and those before training that were the same test."""
    records = history.evals(run)
    at_step = {record.env: record for record in records if record.step == step}
    before = [each for each in records if each.step == 0 and each.is_same_test(at_step.get(each.env, each))]
    return [*before, *at_step.values()]


def _score(record: EvalRecord) -> str:
    if record.score is None:
        return f"none, since {record.flaw}"
    return f"{record.score:.3f}" + (", on training examples" if record.held_out is False else "")


def _cell(text: str) -> str:
    return "".join(f"\\{each}" if each in "\\`*[]<>|" else each for each in " ".join(text.split()))
