import json

import pytest

from rl_envs.gsm8k import load_environment


def write(path, *rows):
    path.write_text("".join(json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in rows))


def test_it_trains_on_train_only(tmp_path):
    write(tmp_path / "train.jsonl", ("Ten hundreds and two more?", "10 + 2 = 12\n#### 1,200"), ("One?", 1))
    write(tmp_path / "test.jsonl", ("Held out?", "#### 3"))
    environment = load_environment(data_dir=str(tmp_path), max_turns=1)
    assert [row["answer"] for row in environment.get_dataset()] == ["1200", "1"]
    assert [row["prompt"][-1]["content"] for row in environment.get_eval_dataset()] == ["Held out?"]


@pytest.mark.parametrize(
    ("text", "message"),
    [('\n{"question": "a"', "line 2"), ('{"q": "a"}', '"question", which is not there'), ("", "is empty")],
)
def test_bad_data_is_refused_with_its_place(tmp_path, text, message):
    (tmp_path / "train.jsonl").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_environment(data_dir=str(tmp_path))
