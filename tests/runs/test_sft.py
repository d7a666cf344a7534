"""SFT through the real command, against plain transformers; then RL from its result."""

import json
import random
from statistics import fmean
from unittest.mock import Mock

import pytest
import tomli_w
import torch

from orchestrator.chat.template import ChatTemplate
from orchestrator.sft.batches import SftBatches
from orchestrator.sft.data import read_data
from rl_checks import models, reference
from rl_core.config.load import load_config
from rl_envs._notes import Listener
from support.runs import env, rl, rows, write_config


def chats(count):
    rng = random.Random(0)

    def text():
        return "".join(rng.choices("abc é\n", k=rng.randint(1, 9))).strip() or "x"

    roles = [["system", "user", "assistant"], ["user", "assistant", "user", "assistant"]]
    return [[{"role": role, "content": text()} for role in roles[number % 2]] for number in range(count)]


def plain_loss(model, chats):
    """ChatML by hand. The reply and its end are labelled, and nothing else."""
    encode, rows = models.tokenizer().encode, []
    for chat in chats:
        pairs = []
        for each in chat:
            reply = encode(f"{each['content']}<|im_end|>")
            pairs += [(token, -100) for token in encode(f"<|im_start|>{each['role']}\n")]
            pairs += [(token, token if each["role"] == "assistant" else -100) for token in reply]
            pairs += [(token, -100) for token in encode("\n")]
        rows.append(torch.tensor(pairs))
    ids, labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100).unbind(-1)
    return model(input_ids=ids.clamp(min=0), labels=labels).loss


def sft_config(folder, model, data, **settings):
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in data))
    config = {"model": str(model), "output_dir": str(folder / "sft"), "max_seq_len": 128} | settings
    config["sft"] = {"data": str(folder / "data.jsonl")} | settings.get("sft", {})
    (folder / "sft.toml").write_text(tomli_w.dumps(config))
    return "@", folder / "sft.toml"


def order_of_an_unbroken_run(config, model, examples):
    """The rows that are held out, and the first rows that are trained on. The seed decides which they are."""
    config = load_config([*map(str, config)]).config
    examples_read = read_data(config.sft, config.model, Listener())
    supply = SftBatches(config, examples_read, ChatTemplate(str(model)), Mock(), seen=0, split_rule="by-row")
    return ([group.example_id for group in groups] for groups in (supply.validation(), supply.take(examples)))


@pytest.mark.tier(1)
def test_losses_are_those_of_plain_transformers_across_ranks_and_a_resume(tiny, tmp_path):
    data, settings = chats(30), {"learning_rate": 1e-3, "batch_size": 10, "lora": {"enabled": False}}
    config = sft_config(
        tmp_path, tiny(), [{"messages": each} for each in data], sft={"validation_interval": 2}, **settings
    )
    said = rl(*config, "--max-steps", 2, "--trainer.ranks", 2, "--trainer.micro-batch-tokens", 64).stdout
    resumed = rl("--resume", tmp_path / "sft", "--max-steps", 4, "--trainer.ranks", 1).stdout

    held_out, stream = order_of_an_unbroken_run(config, tiny(), 60)
    size = 30 - len(held_out)
    first, second = stream[:size], stream[size : 2 * size]
    assert sorted(held_out + first) == sorted(held_out + second) == list(range(30))
    assert held_out and first != second
    held_out, stream = ([data[row] for row in part] for part in (held_out, stream))
    model, metrics = reference.load(tiny()), rows(tmp_path / "sft/metrics.jsonl")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)
    before = float(said.partition("before training: ")[2].split()[0])
    assert before == pytest.approx(plain_loss(model, held_out).item(), abs=1e-3)
    by_example = [row["total"] / row["tokens"] for row in rows(tmp_path / "sft/validation/step_0.jsonl")]
    assert by_example == pytest.approx([plain_loss(model, [example]).item() for example in held_out], rel=1e-4)
    assert f"{before:.4f} before, {metrics[-1]['val/loss']:.4f} after" in resumed.splitlines()[-1]
    for step, row in zip(range(1, 5), metrics, strict=True):
        (loss := plain_loss(model, stream[10 * step - 10 : 10 * step])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert (row["loss"], row["reward/mean"]) == (pytest.approx(loss.item(), rel=1e-4), None)
        assert row["val/loss"] == (None if step % 2 else pytest.approx(plain_loss(model, held_out).item(), rel=1e-4))


def test_rl_learns_after_sft_what_it_cannot_alone_and_its_rollouts_teach_again(tmp_path):
    """The reward needs the exact format, which a random model never writes. SFT shows it with random answers."""
    model, rng = models.build("qwen3", tmp_path / "model", initializer_range=0.3), random.Random(0)
    data = [{"prompt": f"Example {number}", "completion": f"<a>{rng.choice('wxyz')}</a>"} for number in range(200)]
    lora = {"r": 8}
    rl("sft", *sft_config(tmp_path, model, data, max_steps=80, batch_size=8, learning_rate=1e-2, lora=lora))

    config = write_config(tmp_path, model, env=[env("formatted")], max_steps=15, batch_size=32, learning_rate=1e-3)
    rl(*config, "--start-from", tmp_path / "sft")
    rl(*config, "--output-dir", tmp_path / "alone")
    after, alone = (
        [row["reward/mean"] for row in rows(tmp_path / name / "metrics.jsonl")] for name in ("run", "alone")
    )
    assert max(alone) == 0
    assert fmean(after[-3:]) > after[0] + 0.1 > 0.1

    flags = ["--sft.data", tmp_path / "run", "--output-dir", tmp_path / "again", "--max-steps", 1, "--batch-size", 4]
    rl("sft", *config, *flags)
    assert rows(tmp_path / "again/metrics.jsonl")[0]["tokens/assistant"] == 4 * len("<a>x</a>$")
