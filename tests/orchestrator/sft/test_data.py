import json

import pytest
from datasets import Dataset

from orchestrator.chat.template import ChatTemplate
from orchestrator.sft.batches import SftBatches
from orchestrator.sft.data import read_data
from rl_checks import models
from rl_core.config import Config
from rl_core.config.sft import Sft
from rl_core.errors import InputError
from rl_core.events import Reporter
from rl_envs._notes import Listener
from rl_envs.dataset import load_environment

USER, REPLY = {"role": "user", "content": "Qué?"}, {"role": "assistant", "content": "4"}
THINKER = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}<think></think>"
    "{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FORGETFUL = (
    "{% for m in messages %}{{ m.role }}:{{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:<think>\n{% endif %}"
)


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def first(data, **settings):
    return [*read_data(Sft(data=str(data), **settings), "m", Listener())][0]  # noqa: RUF015


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, REPLY]},
        {"messages": [USER, REPLY], "prompt": "Qué?"},
        {"prompt": [USER], "completion": [REPLY]},
        {"Question": "Qué?", "answer": 4},
        {"instruction": "Qué?", "input": "", "output": "4"},
        {"prompt": json.dumps([USER]), "completion": json.dumps([REPLY])},
        {"conversations": [{"from": "human", "value": "Qué?"}, {"from": "gpt", "value": "4"}]},
    ],
)
def test_the_usual_layouts_give_one_chat(row, tmp_path):
    assert first(write(tmp_path / "a.jsonl", row)).messages == [USER, REPLY]


def test_alpacas_input_and_a_system_column_reach_the_prompt(tmp_path):
    row = {"system": "Be brief.", "instruction": "Translate", "input": "chat", "output": "cat"}
    messages = first(write(tmp_path / "a.jsonl", row)).messages
    assert [each["content"] for each in messages] == ["Be brief.", "Translate\n\nchat", "cat"]


def test_csv_as_a_spreadsheet_saves_it_and_parquet_give_the_same(tmp_path):
    (tmp_path / "a.csv").write_bytes("\ufeffPrompt;Completion\r\nQué? ;4\r\n;\r\n".encode())
    Dataset.from_list([{"messages": [USER, REPLY]}]).to_parquet(tmp_path / "a.parquet")
    assert first(tmp_path / "a.csv").messages == first(tmp_path / "a.parquet").messages == [USER, REPLY]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"body": "a"}, "no prompt"),
        ({"prompt": "a"}, "no reply"),
        ({"messages": [USER]}, "no reply"),
        ({"messages": [{"role": "bot", "content": "a"}]}, '"role"'),
        ({"messages": [USER, {"role": "assistant"}]}, '"content"'),
        ({"prompt": "a", "answer": "b", "response": "c"}, "sft.completion_column"),
    ],
)
def test_a_bad_row_is_named(row, message, tmp_path):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        first(write(tmp_path / "a.jsonl", {"messages": [USER, REPLY]}, row))


def sft_batches(tmp_path, rows, template=models.CHATML, max_seq_len=128):
    models.tokenizer(template).save_pretrained(tmp_path)
    config = Config(model="m", max_seq_len=max_seq_len, sft={"data": write(tmp_path / "a.jsonl", *rows)})
    examples, reporter = read_data(config.sft, "m", Listener()), Reporter(tmp_path / "events", "sft")
    return SftBatches(config, examples, ChatTemplate(str(tmp_path)), reporter, 0, "by-row")


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        (models.CHATML, {"prompt": [USER, REPLY, USER], "completion": "5"}, ["5<|im_end|>"]),
        (models.CHATML, {"prompt": [USER, REPLY], "completion": "2"}, ["2<|im_end|>"]),
        (THINKER, {"messages": [USER, REPLY] * 2}, ["<think></think>4<|im_end|>"] * 2),
        (None, {"prompt": "2+2 is", "completion": " 4"}, [" 4<|im_end|>"]),
        (FORGETFUL, {"prompt": "a", "completion": "<think>\nso</think>4"}, ["so</think>4<|im_end|>"]),
        (FORGETFUL, {"prompt": "a", "completion": "<a>4</a>"}, ["</think>\n\n<a>4</a><|im_end|>"]),
        (
            models.CHATML,
            {"messages": [USER, REPLY | {"reasoning_content": "so"}]},
            ["<think>\nso\n</think>\n\n4<|im_end|>"],
        ),
        (models.CHATML, {"messages": [USER, REPLY | {"weight": 0}, USER, REPLY]}, ["4<|im_end|>"]),
    ],
)
def test_only_the_replies_train_each_as_it_would_be_sampled(template, row, expected, tmp_path):
    batches = sft_batches(tmp_path, [row], template)
    turns = batches.take(1)[0].rollouts[0].turns
    assert [models.tokenizer().decode(turn.sampled_ids) for turn in turns] == expected


def test_long_examples_are_left_out_and_counted_before_training(tmp_path):
    rows = [{"prompt": "a" * (200 if n % 10 else 1) + str(n), "completion": "b"} for n in range(300)]
    batches = sft_batches(tmp_path, rows)
    assert len(batches.training_rows) + batches.held_out_count == 30
    assert {group.example_id % 10 for group in batches.take(50)} == {0}
    assert "270 of the 300 examples are left out" in (tmp_path / "events").read_text()
    with pytest.raises(InputError, match="Raise max_seq_len"):
        sft_batches(tmp_path, rows[1:2])


def test_the_rows_that_rl_holds_out_are_never_trained_on_however_often_they_repeat(tmp_path):
    batches = sft_batches(tmp_path, [{"question": f"q{n % 50}", "answer": n} for n in range(200)])
    validated = {group.example_id % 50 for group in batches.validation()}
    held_out = load_environment(str(tmp_path / "a.jsonl")).eval_dataset
    assert validated == {int(row["prompt"][0]["content"][1:]) for row in held_out} != set()
    assert not validated & {row % 50 for row in batches.training_rows}
