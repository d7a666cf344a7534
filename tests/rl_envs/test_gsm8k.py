import json
from fractions import Fraction

import pytest

from rl_envs.gsm8k import final_number, load_environment


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("So she has 1,200 pens.", 1200),
        ("It costs $18.00.", 18),
        (r"Of 3 kinds: \boxed{1{,}200} in 2 boxes", 1200),
        (r"\boxed{\$18.50}", Fraction(37, 2)),
        (r"\boxed{7 \text{ hens}} after 9 days", 7),
        (r"\boxed{\frac{3}{4}}", Fraction(3, 4)),
        ("2 + 3 = 5\n#### 5\nCheck: 5 - 3 = 2", 5),
        ("#### 4\nNo, wait.\n#### -$6", -6),
        ("#### Step 1\nShe has 12.", 12),
        ("It takes 20-2", 2),
        ("The sides are 1,2,3", 3),
        ("I do not know.", None),
        ("#### 1/0", None),
        pytest.param("9" * 10_000, None, id="endless"),
    ],
)
def test_the_final_number_is_read_as_a_person_would(text, expected):
    assert final_number(text) == expected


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
    [('\n{"question": "a"', "line 2"), ('{"q": "a"}', '"question" and "answer"'), ("", "is empty")],
)
def test_bad_data_is_refused_with_its_place(tmp_path, text, message):
    (tmp_path / "train.jsonl").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_environment(data_dir=str(tmp_path))
