"""Writes the README of an export, which says how it was trained and how it scored."""

import json
from pathlib import Path

from rl_core.config import Config
from rl_core.config.algorithms import AlgorithmChoice
from rl_core.model.setup import ModelSetup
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
{usage}
```
"""
MARKDOWN_SPECIALS = "\\`*[]<>|"


def model_card(run: RunFolder, config: Config, step: int, standalone: bool, setup: ModelSetup, stop: str = "") -> str:
    """Returns the card. It may be published, so it has no path of this machine and no argument of an environment."""
    base = _public_name(config.model)
    if config.sft and config.is_sft:
        tag, method = "sft", "supervised fine-tuning"
        trained_on = _public_name(config.sft.data)
        loss = "cross-entropy"
        batch = f"{config.batch_size} examples"
    else:
        tag, method = "reinforcement-learning", "reinforcement learning"
        trained_on = ", ".join(_public_name(env.label) for env in config.env)
        loss = "; ".join(map(_describe_algorithm, config.algorithms))
        batch = config.describe_batch()
        if config.teacher and config.uses_teacher:
            loss += f", and the teacher {_public_name(config.teacher.model)}"

    settings = {
        "Trained on": trained_on,
        "Loss": loss,
        "LoRA": f"rank {config.lora.r}, alpha {config.lora.alpha:g}" if config.lora.enabled else "none",
        "Learning rate": "auto" if config.learning_rate == "auto" else f"{config.learning_rate:g}",
        "Batch": batch,
    }
    if setup.nf4:
        settings["Base model"] = "in 4 bits (NF4)" + (", and then dequantised" if standalone else "")
    if setup.chat_template:
        settings["Chat template"] = "the one in this folder"
    if stop:
        settings["Chat template"] += f". Give the sampler the stop string {json.dumps(stop)}"
    for record in _comparable_evals(run, step):
        settings[f"Eval reward on {_public_name(record.env)}, step {record.step}"] = _format_score(record)

    hub_owner, _, model_name = base.rpartition("/")
    return CARD.format(
        library="transformers" if standalone else "peft",
        usage=_usage(base, standalone, setup),
        what="A fine-tune of" if standalone else "A LoRA adapter for",
        base_field=f"base_model: {json.dumps(base)}\n" if hub_owner else "",
        title=_escape(config.name or f"{model_name}, trained on {trained_on}"),
        base=base.replace("`", ""),
        step=step,
        tag=tag,
        method=method,
        rows="\n".join(f"| {_escape(name)} | {_escape(value)} |" for name, value in settings.items()),
    )


def _usage(base: str, standalone: bool, setup: ModelSetup) -> str:
    """Returns the code that loads the export as the model that was trained."""
    loader = "AutoModelForImageTextToText" if setup.sees_images else "AutoModelForCausalLM"
    if standalone:
        return f'from transformers import {loader}\n\nmodel = {loader}.from_pretrained("THIS_FOLDER")'
    if not (setup.nf4 or setup.sees_images):
        loader = "AutoPeftModelForCausalLM"
        return f'from peft import {loader}\n\nmodel = {loader}.from_pretrained("THIS_FOLDER")'
    arguments = json.dumps(base.replace("`", ""))
    lines = ["from peft import PeftModel", f"from transformers import {loader}", ""]
    if setup.nf4:
        lines[1] += ", BitsAndBytesConfig"
        lines.append(
            'nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)'
        )
        arguments += ", quantization_config=nf4"
    lines += [f"base = {loader}.from_pretrained({arguments})", 'model = PeftModel.from_pretrained(base, "THIS_FOLDER")']
    return "\n".join(lines)


def _describe_algorithm(choice: AlgorithmChoice) -> str:
    text = _public_name(choice.loss.name)
    if choice.label:
        text += f" on {_public_name(choice.label)}"
    if choice.advantage.name:
        text += f", with the advantage {_public_name(choice.advantage.name)}"
    return text


def _public_name(name: str) -> str:
    """Returns the last part of a path. Any other name stays as it is."""
    is_path = name.startswith(("/", "~", ".")) or Path(name).exists()
    return Path(name).name if is_path else name


def _comparable_evals(run: RunFolder, step: int) -> list[EvalRecord]:
    """Returns the evals of this step, and those before training that were the same test."""
    records = history.evals(run)
    at_step = {record.env: record for record in records if record.step == step}
    before_training = []
    for record in records:
        later = at_step.get(record.env)
        if record.step == 0 and (later is None or record.is_same_test(later)):
            before_training.append(record)
    return [*before_training, *at_step.values()]


def _format_score(record: EvalRecord) -> str:
    if record.score is None:
        return f"none, since {record.flaw}"
    if record.held_out is False:
        return f"{record.score:.3f}, on training examples"
    return f"{record.score:.3f}"


def _escape(text: str) -> str:
    """Returns the text on one line, with nothing that Markdown would interpret."""
    one_line = " ".join(text.split())
    return "".join(f"\\{character}" if character in MARKDOWN_SPECIALS else character for character in one_line)
