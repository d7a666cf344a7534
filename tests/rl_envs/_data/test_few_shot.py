"""These tests check which rows become few-shot examples, and how a prompt shows them."""

import itertools
import json
import random
from collections import Counter

import pytest

from rl_envs._data import splits
from support.scripted import rewards

LABELS = ["common"] * 40 + ["seldom"] * 12 + ["rare"] * 8
ROWS = [{"text": f"Message {at}", "label": label} for at, label in enumerate(LABELS)]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def questions(examples):
    return [row["prompt"][-1]["content"] for row in examples]


def shots(environment):
    """Returns the question and the reply of each example that the first prompt shows."""
    texts = [message["content"] for message in environment.dataset[0]["prompt"][:-1] if message["role"] != "system"]
    return list(zip(texts[::2], texts[1::2], strict=True))


@pytest.mark.parametrize("rule", [splits.BY_ROW, splits.DRAWN])
def test_all_prompts_share_examples_that_are_in_neither_split(rule, load):
    args = {"rule": rule, "eval_fraction": 0.2, "system_prompt": "Sort."}
    plain = load(ROWS, **args)
    environment = load(ROWS, few_shot=6, rewards={"choice": 1}, **args)

    prompts = [row["prompt"] for row in [*environment.dataset, *environment.eval_dataset]]
    assert all(prompt[:-1] == prompts[0][:-1] for prompt in prompts)
    assert [message["role"] for message in prompts[0]] == ["system", *["user", "assistant"] * 6, "user"]

    shown = dict(shots(environment))
    assert shown.items() <= {(row["text"], row["label"]) for row in ROWS}
    assert questions(environment.eval_dataset) == questions(plain.eval_dataset)
    assert sorted([*shown, *questions(environment.dataset)]) == sorted(questions(plain.dataset))
    assert "of the file's 60 rows" in environment._eval_note


@pytest.mark.parametrize("count", [2, 3, 7, 12])
def test_labels_are_covered_evenly_and_mixed(count, load):
    replies = [reply for _, reply in shots(load(ROWS, few_shot=count))]
    counts = [Counter(replies)[label] for label in set(LABELS)]
    assert sum(counts) == count
    assert max(counts) - min(counts) <= 1
    assert max(len(list(run)) for _, run in itertools.groupby(replies)) <= 2


def test_the_order_of_rows_and_the_held_out_share_do_not_matter_and_a_new_row_displaces_one_at_most(load):
    chosen = shots(load(ROWS, few_shot=6))
    assert shots(load(random.Random(0).sample(ROWS, len(ROWS)), few_shot=6, eval_fraction=0.1)) == chosen
    for at in range(5):
        longer = [*ROWS, {"text": f"Message {60 + at}", "label": "rare"}]
        assert len(set(chosen) - set(shots(load(longer, few_shot=6)))) <= 1


def test_duplicates_leave_with_their_example(load):
    rows = [{"text": text, "label": at} for at in range(5) for text in (f"Row {at}", f"row  {at}")]
    environment = load(rows, few_shot=3)
    shown = {reply for _, reply in shots(environment)}
    assert sorted(row["answer"] for row in environment.dataset) == sorted(list(set("01234") - shown) * 2)


def test_a_question_that_a_held_out_row_also_has_is_never_shown(load, tmp_path):
    (tmp_path / "eval.csv").write_text("question,context,answer\nA,new,1\nB,new,2\nC,new,3")
    table = "question,context,answer\nA,old,1\nB,old,2\nC,old,3\nD,old,4"
    environment = load(table, eval_path=str(tmp_path / "eval.csv"), prompt_column="question", few_shot=1)
    assert shots(environment) == [("D", "4")]


def test_unusually_long_rows_are_passed_over(load):
    rows = [{"text": f"Row {at}" + " and more" * 50 * (at % 3 == 0), "label": at} for at in range(15)]
    assert all("more" not in question for question, _ in shots(load(rows, few_shot=10)))


@pytest.mark.parametrize(
    ("answer", "args", "reply"),
    [
        ("Oslo", {"answer_tag": "a", "rewards": {"exact": 0.5, "format": 0.5}}, "<a>Oslo</a>"),
        (["Oslo", "Christiania"], {}, "Oslo"),
        ("2 + 2 = 4\n#### 4", {"rewards": {"numeric": 1}}, "2 + 2 = 4\n#### 4"),
        ("2 + 2 = 4\n#### 4", {"answer_tag": "a"}, "2 + 2 = 4\n<a>4</a>"),
        ({"z": "é", "n": None, "a": 1}, {"rewards": {"json": 1}}, '{"z": "é", "a": 1}'),
        ({"f": "\\boxed{1}"}, {"rewards": {"json": 1}, "answer_tag": "a"}, '<a>{"f": "\\\\boxed{1}"}</a>'),
    ],
)
async def test_an_example_replies_as_the_reward_wants(answer, args, reply, load):
    environment = load([{"question": name, "answer": answer} for name in "XY"], few_shot=1, **args)
    assert shots(environment)[0][1] == reply
    assert await rewards(environment, [reply]) == [1]


def test_an_example_with_options_shows_them_and_replies_with_the_letter(load):
    [(question, reply)] = shots(load("question,A,B,answer\nSky?,red,blue,blue\nSea?,red,blue,blue", few_shot=1))
    assert (question[4:], reply) == ("\n\nA. red\nB. blue", "B")


@pytest.mark.parametrize(
    ("prefill", "answer", "args", "whole"),
    [
        ("It is", "sad", {}, "It is sad"),
        ("It is (", "sad", {}, "It is (sad"),
        ("Sure. <a>", "sad", {"answer_tag": "a"}, "Sure. <a>sad</a>"),
        ("Well:", "sad", {"answer_tag": "a"}, "Well: <a>sad</a>"),
        ("<think>", "sad", {}, "sad"),
        ('{"', {"a": 1}, {"rewards": {"json": 1}}, '{"a": 1}'),
    ],
)
def test_an_example_completes_its_prefill(prefill, answer, args, whole, load):
    rows = [{"prompt": [user(name), assistant(prefill)], "answer": answer} for name in "XY"]
    prompt = load(rows, few_shot=1, **args).dataset[0]["prompt"]
    assert [prompt[-3], prompt[-1]] == [assistant(whole), assistant(prefill)]


@pytest.mark.parametrize("systems", [("Be brief.", "Be brief."), ("In French.", "In German.")])
def test_a_chat_is_shown_whole_and_a_system_prompt_of_its_own_stays_with_it(systems, load):
    chats = [
        [{"role": "system", "content": system}, user("Hi"), assistant("Yes?"), user(f"Say {at}"), assistant(str(at))]
        for at, system in enumerate(systems)
    ]
    [example] = load([{"messages": chat} for chat in chats], few_shot=1, system_prompt="Be kind.").dataset
    own = int(example["answer"])
    opening = "Hi" if systems[0] == systems[1] else f"{systems[1 - own]}\n\nHi"
    system = {"role": "system", "content": f"{systems[own]}\nBe kind."}
    expected = [system, user(opening), *chats[1 - own][2:], *chats[own][1:-1]]
    assert json.dumps(example["prompt"]) == json.dumps(expected)


@pytest.mark.parametrize(
    ("table", "args", "message"),
    [
        ("text,label\nA,1\nB,2", {"few_shot": 2}, "few_shot = 2 is too many.* is 2,"),
        ("text,label\nA,1\na,1\nB,2", {"few_shot": 3}, "few_shot = 3 is too many.* is 2,"),
        ("text\nA\nB", {"few_shot": 1, "rewards": {"length": 1}}, "have an answer .* is 0,"),
        ("text,label\nA,1\nB,2", {"few_shot": -1}, "greater than or equal to 0"),
    ],
)
def test_too_few_rows_are_refused(table, args, message, load):
    with pytest.raises(ValueError, match=message):
        load(table, **args)
