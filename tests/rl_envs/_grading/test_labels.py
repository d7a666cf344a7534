"""These tests compare the reward `choice` with what a person would mark right, and check what the model is told."""

import itertools

import pytest

from orchestrator.worker.protocol import Reply
from rl_envs._grading.labels import find_labels, gives_label
from support.scripted import rewards

CHOICE = {"choice": 1}
LABELS = ["PlayMusic", "card_lost", "urgent", "not urgent", "1", "10", "-1", "A", "B", "AB", "C", "C++", "it is late"]
LABELS += ["late", "苦情"]
KEYS = find_labels(LABELS * 2)


def table(labels):
    return [{"text": f"Message {at}", "label": label} for at, label in enumerate(labels)]


def system_prompt(examples):
    first = examples[0]["prompt"][0]
    return first["content"] if first["role"] == "system" else None


@pytest.mark.parametrize(
    ("reply", "paid"),
    [
        (" playmusic.\n", "PlayMusic"),
        ("Play Music!", "PlayMusic"),
        ("**Card lost**.", "card_lost"),
        ('The intent is "card-lost".', "card_lost"),
        ("**Answer:** urgent", "urgent"),
        ("Label:\nurgent", "urgent"),
        ("Not urgent", "not urgent"),
        ("It is not urgent.", "not urgent"),
        ("1.", "1"),
        ("10.0", "10"),
        ("-1", "-1"),
        ("ab", "AB"),
        ("c++", "C++"),
        ("It is late", "it is late"),
        ("苦情。", "苦情"),
        ("", None),
        ("1 0", None),
        ("1.5", None),
        ("A B", None),
        ("A-B", None),
        ("urgent?", None),
        ("urgent...", None),
        ("Maybe urgent", None),
        ("The answer is not PlayMusic", None),
        ("The wrong answer is PlayMusic", None),
        ("Nicht PlayMusic", None),
        ("My card is lost, and it is urgent", None),
        pytest.param('"' * 5000 + "urgent" + '"' * 5000, None, id="many quotes"),
    ],
)
def test_a_reply_is_paid_for_one_label_at_most(reply, paid):
    assert [label for label in LABELS if gives_label(reply, label, KEYS, cut_off=False)] == ([paid] if paid else [])


def test_no_list_of_two_labels_pays():
    for first, second in itertools.permutations(["PlayMusic", "urgent", "1", "10", "A", "B"], 2):
        for joint in (" ", ", ", "\n", " or ", "/", ". ", ". Answer: "):
            assert not any(gives_label(first + joint + second, label, KEYS, cut_off=False) for label in LABELS)


async def test_a_cut_off_reply_counts_only_if_it_could_be_nothing_else(load):
    def cut(text):
        return [Reply(0, {"role": "assistant", "content": text}, "length", [1], [2], [-1.0])]

    environment = load(table(["1", "10"]), rewards=CHOICE)
    assert await rewards(environment, ["1"], cut("1"), ["10"]) == [1, 0, 0]
    assert await rewards(environment, cut("10"), cut("10,"), row=1) == [1, 0]


@pytest.mark.parametrize(
    ("labels", "args", "expected"),
    [
        (["spam", "Ham", "ham ", "ham"], {}, "Answer with one of these labels: ham, spam."),
        ([10, 2, 1], {"system_prompt": "Rate 1 to 10."}, "Rate 1 to 10.\nAnswer with one of these labels: 1, 2, 10."),
        (["2.0", "1.0", "1.50"], {}, "Answer with one of these labels: 1, 1.50, 2."),
        (["b", "a, c"], {}, 'Answer with one of these labels: "a, c", "b".'),
        (["spam", "ham"], {"system_prompt": "Spam or ham?"}, "Spam or ham?"),
        (["spam", "ham"], {"prompt_template": "Spam or ham? {text}"}, None),
        (["ok", "not ok"], {"system_prompt": "Not ok?"}, "Not ok?\nAnswer with one of these labels: not ok, ok."),
        (
            ["y", "n"],
            {"answer_tag": "a"},
            "Answer with one of these labels: n, y.\nPut your final answer between <a> and </a>.",
        ),
    ],
)
def test_the_model_is_told_the_labels_unless_the_prompt_names_them(labels, args, expected, load):
    assert system_prompt(load(table(labels), rewards=CHOICE, **args).dataset) == expected
    assert not load.warnings


def test_a_label_that_stands_alone_among_common_ones_is_named(load):
    load(table(["spam", "ham"] * 5 + ["HAM", "#N/A"]), rewards=CHOICE)
    [warning] = load.warnings
    assert 'only one training row: "#N/A".' in warning


async def test_options_are_labels_by_their_letters(load):
    environment = load("question,A,B,answer\nSky?,red,blue,blue\nBlood?,red,blue,A", rewards=CHOICE)
    assert system_prompt(environment.dataset) is None
    assert await rewards(environment, ["B"], ["Blue"], ["B. blue"], ["A"], ["A. blue"]) == [1, 1, 1, 0, 0]


def test_a_label_of_held_out_rows_alone_is_not_listed_but_is_scored_and_named(load, tmp_path):
    (tmp_path / "eval.csv").write_text("text,label\nNew,eggs\nNewer,HAM")
    args = {"rewards": CHOICE, "eval_path": str(tmp_path / "eval.csv")}
    environment = load(table(["spam", "ham"]), **args)
    assert system_prompt(environment.eval_dataset) == "Answer with one of these labels: ham, spam."
    assert [row["answer"] for row in environment.eval_dataset] == ["eggs", "HAM"]
    assert gives_label("Eggs.", "eggs", find_labels(["spam", "ham"]), cut_off=False)

    load(table(["spam", "ham"]), system_prompt="Spam, ham or eggs?", **args)
    [warning] = load.warnings
    assert '1 of the held-out rows, such as "eggs"' in warning


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([f"city {at}" for at in range(12)], "labels that repeat.* 12 training rows have 12 different"),
        (list(range(201)) * 2, "at most 200.* 201 different"),
        (["yes", "Yes."], "two labels or more"),
        (["yes", "Two\nlines"], "line 2: .* is no label"),
        (["yes", "long " * 30], "line 2: .* is no label"),
        (["yes", ""], "line 2: no answer"),
    ],
)
def test_answers_that_are_no_labels_are_refused(labels, message, load):
    with pytest.raises(ValueError, match=message):
        load(table(labels), rewards=CHOICE)
