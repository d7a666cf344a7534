"""A run in 4 bits, and one of a base model. What follows from a run uses its set-up without being told."""

import json

import pytest
from transformers import AutoTokenizer

from rl_checks import models, reference
from support.nf4 import dequantised
from support.runs import TASK, assert_engines_agree, rl, rows, turns_of, write_config


def evaluated_turns(folder, *arguments):
    rl(
        "eval",
        TASK,
        "-n",
        2,
        "-r",
        2,
        "--sampling.max-tokens",
        6,
        "--max-seq-len",
        128,
        "--output-dir",
        folder,
        *arguments,
    )
    (file,) = folder.glob("evals/*.jsonl")
    return [turn for rollout in rows(file) for turn in turns_of(rollout)]


def test_an_adapter_that_was_trained_in_4_bits_is_evaluated_merged_and_continued_on_those(tiny, tmp_path):
    rl(*write_config(tmp_path, tiny(), quantization="nf4", inference={"take_turns": True}, lora={"r": 4, "alpha": 6}))
    run = tmp_path / "run"
    assert_engines_agree(rows(run / "metrics.jsonl"))
    trained = reference.load(dequantised(tiny(), tmp_path / "plain"), run / "final")
    turns = evaluated_turns(tmp_path / "eval", "-m", run)
    assert reference.mismatch(trained, turns)[0] < 1e-7

    rl("export", run, "--merge", "--output", tmp_path / "merged")
    assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()
    assert reference.mismatch(reference.load(tmp_path / "merged"), turns)[0] < 1e-7

    rl("export", run, "--output", tmp_path / "adapter")
    usage = (tmp_path / "adapter/README.md").read_text().partition("```python")[2].partition("```")[0]
    usage = usage.replace("THIS_FOLDER", str(tmp_path / "adapter")).replace(f'"{tiny().name}"', f'"{tiny()}"')
    exec(usage, names := {})
    assert reference.mismatch(names["model"].train(), turns)[0] < 1e-5

    (later := tmp_path / "later").mkdir()
    arguments = write_config(later, tmp_path / "adapter", lora={}, max_steps=1)
    assert "rank 4 and alpha 6" in rl(*arguments).stdout
    first_turns = [turn for rollout in rows(later / "run/rollouts/step_1.jsonl") for turn in turns_of(rollout)]
    assert reference.mismatch(trained, first_turns)[0] < 1e-7
    assert (
        "must keep its quantization"
        in rl(*arguments, "--resume", "--max-steps", 2, "--quantization", "none", status=2).stderr
    )
    rl(*arguments, "--resume", "--max-steps", 2)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = models.build("llama", tmp_path_factory.mktemp("base"), template=None, eos_token_id=258, vocab_size=259)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"eos_token": "<|endoftext|>"})
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("lora", [True, False])
def test_a_borrowed_template_stays_with_the_run_and_its_export(lora, base, tmp_path):
    (file := tmp_path / "chatml.jinja").write_text(models.CHATML)
    arguments = write_config(tmp_path, base, chat_template=str(file), lora={"enabled": lora}, max_steps=1)
    rl(*arguments)
    file.unlink()
    rl(*arguments, "--resume", "--max-steps", 2)
    rl("export", tmp_path / "run", "--output", tmp_path / "export")

    rollout = rows(tmp_path / "run/rollouts/step_2.jsonl")[0]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "export")
    ids = tokenizer.apply_chat_template(rollout["prompt"], add_generation_prompt=True, return_dict=False)
    assert ids == rollout["turns"][0]["prompt_ids"]
    assert json.loads((tmp_path / "export/generation_config.json").read_text())["eos_token_id"] == [258, models.END]
    turn = evaluated_turns(tmp_path / "eval", "-m", tmp_path / "export")[0]
    assert tokenizer.decode(turn.prompt_ids).startswith("<|im_start|>user\n")


def test_a_base_model_gets_plain_text_in_sft_and_in_rl(base, tmp_path):
    (data := tmp_path / "data.csv").write_text("prompt,completion\n" + "".join(f"Q{n},A\n" for n in range(8)))
    flags = ["--model", base, "--sft.data", data, "--max-steps", 1, "--batch-size", 4, "--max-seq-len", 128]
    assert "has no chat template" in rl("sft", *flags, "--output-dir", tmp_path / "sft").stdout
    rl(*write_config(tmp_path, tmp_path / "sft", lora={}, max_steps=1))
    rollout = rows(tmp_path / "run/rollouts/step_1.jsonl")[0]
    text = AutoTokenizer.from_pretrained(base).decode(rollout["turns"][0]["prompt_ids"])
    assert text == f"User: {rollout['prompt'][0]['content']}\n\nAssistant:"
