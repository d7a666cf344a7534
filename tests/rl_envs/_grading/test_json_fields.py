"""These tests compare the reward `json` with F1 scores that are worked out in the tests."""

import json
import random

import pandas
import pytest

from rl_envs._grading.json_fields import field_f1, find_object
from support.scripted import rewards

JSON = {"json": 1}
SLOTS = [{"year": "1999", "artist": "Sinéad O'Connor"}, {"city": "Oslo"}, {}]
ROWS = [{"text": f"Request {at}", "slots": slots} for at, slots in enumerate(SLOTS)]
TOLD_JSON = "Answer with a JSON object."
TOLD_KEYS = "Answer with a JSON object, with those of these keys that apply: year, artist, city."


@pytest.mark.parametrize(
    ("given", "right", "expected"),
    [
        ({"b": 2, "a": 1}, {"a": 1, "b": 2}, 1),
        ({"a": 1}, {"a": 1, "b": 2}, 2 / 3),
        ({"a": 1, "b": 3}, {"a": 1, "b": 2}, 1 / 2),
        ({"a": 1, "b": 2, "c": 3}, {"a": 1, "b": 2}, 4 / 5),
        ({"a": "4", "b": 4.0, "c": "True", "d": " new  YORK"}, {"a": 4, "b": 4, "c": True, "d": "New York"}, 1),
        ({"a": 7, "b": 1}, {"a": "007", "b": True}, 0),
        ({"A": 1}, {"a": 1}, 0),
        ({"a": 0, "b": False}, {}, 0),
        ({"a": 1, "b": None, "c": "", "d": [], "e": {}}, {"a": 1, "f": None}, 1),
        ({}, {}, 1),
        ({}, {"a": 1}, 0),
        ({"a": {"x": 1, "y": 3}}, {"a": {"x": 1, "y": 2}}, 1 / 2),
        ({"a.x": 1, "x": 1}, {"a": {"x": 1}}, 0),
        ({"a": [2, 1]}, {"a": [1, 2]}, 1),
        ({"a": [1, 1, 1]}, {"a": [1]}, 1 / 2),
        ({"a": [1, 2]}, {"a": 1}, 0),
        ({"a": [{"x": 1, "y": 4}, {"x": 3, "y": 2}]}, {"a": [{"x": 1, "y": 2}, {"x": 3, "y": 4}]}, 0),
    ],
)
def test_each_field_earns_its_share(given, right, expected):
    assert field_f1(given, right) == pytest.approx(expected)


def test_neither_dropping_a_right_field_nor_adding_a_wrong_one_pays():
    rng = random.Random(0)
    for _ in range(200):
        right = {key: rng.randrange(2) for key in rng.sample("abcdef", rng.randint(1, 6))}
        given = {key: rng.randrange(2) for key in rng.sample("abcdef", rng.randint(1, 6))}
        shared = given.items() & right.items()
        score = field_f1(given, right)
        precision, recall = len(shared) / len(given), len(shared) / len(right)
        assert score == pytest.approx(2 * precision * recall / (precision + recall) if shared else 0)
        for key, _ in shared:
            assert field_f1(given | {key: None}, right) < score
            assert field_f1(given | {"z": 1}, right) < score


@pytest.mark.parametrize(
    "reply", ['{"a": "}{"}', '```json\n{\n  "a": "}{"\n}\n```', 'Here it is: {"a": "}{"}. Anything else?']
)
def test_one_object_may_have_text_around_it(reply):
    assert find_object(reply, cut_off=False) == {"a": "}{"}


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "a: 1",
        "{'a': 1}",
        '{"a": 1,}',
        '{"a": NaN}',
        '{"a": 1, "a": 2}',
        '{"a": 1} or {"a": 2}',
        '[{"a": 1}]',
        '{"a": 1}, "b": 2}',
        '{"b": {"a": 1}',
        pytest.param('{"a": ' * 33 + "1" + "}" * 33, id="deep"),
        pytest.param('{"a": ' + "[" * 200_000, id="too deep to parse"),
        pytest.param('{"a": ' + "9" * 10_000 + "}", id="huge number"),
    ],
)
def test_anything_but_one_whole_object_is_not_read(reply):
    assert find_object(reply, cut_off=False) is None


def test_a_cut_off_reply_counts_only_if_it_ends_with_its_object():
    assert find_object('```json\n{"a": 1}\n``', cut_off=True) == {"a": 1}
    assert find_object('{"a": 1} Or perhaps', cut_off=True) is None


@pytest.mark.parametrize("name", ["a.jsonl", "json.csv", "pandas.csv", "a.parquet"])
async def test_rows_with_different_keys_read_alike_from_any_file(name, load, tmp_path):
    frame = pandas.DataFrame(ROWS)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.assign(slots=frame.slots.map(json.dumps)).to_csv(tmp_path / "json.csv", index=False)
    frame.to_csv(tmp_path / "pandas.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")

    environment = load(None, name, answer_column="slots", rewards=JSON)
    replies = [[json.dumps(SLOTS[0])], ['{"year": 1999}'], ["{}"], ["1999"]]
    assert await rewards(environment, *replies) == pytest.approx([1, 2 / 3, 0, 0])
    assert await rewards(environment, *replies, row=2) == [0, 0, 1, 0]

    shown = load(None, name, answer_column="slots", rewards=JSON, few_shot=2).dataset[0]["prompt"]
    assert all(json.loads(message["content"]) in SLOTS for message in shown if message["role"] == "assistant")


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({}, TOLD_KEYS),
        ({"system_prompt": "Write JSON."}, f"Write JSON.\n{TOLD_KEYS}"),
        ({"system_prompt": "Find the year, artist or city."}, f"Find the year, artist or city.\n{TOLD_JSON}"),
        ({"system_prompt": "JSON of year, artist, city"}, "JSON of year, artist, city"),
        ({"system_prompt": "Write JSON.", "prompt_template": "{text} Fields: {fields}"}, "Write JSON."),
    ],
)
def test_the_model_is_told_what_its_prompt_leaves_unsaid(args, expected, load):
    rows = [row | {"fields": ", ".join(row["slots"]) or "none"} for row in ROWS]
    assert load(rows, answer_column="slots", rewards=JSON, **args).dataset[0]["prompt"][0]["content"] == expected


def test_the_model_is_shown_the_shape_of_nested_answers(load):
    answers = [{"to": {"city": "Oslo"}, "items": [], "gift": None}, {"to": {"zip": 1}, "items": [{"a": 1}, {"b": [2]}]}]
    environment = load([{"text": str(at), "answer": answer} for at, answer in enumerate(answers)], rewards=JSON)
    shape = environment.dataset[0]["prompt"][0]["content"].partition("that apply: ")[2]
    assert shape == '{"to": {"city": "...", "zip": "..."}, "items": [{"a": "...", "b": ["..."]}]}'


def test_keys_that_are_data_are_not_listed(load):
    environment = load([{"text": str(at), "answer": {f"name {at}": 1}} for at in range(60)], rewards=JSON)
    assert environment.dataset[0]["prompt"][0]["content"] == TOLD_JSON


async def test_an_object_may_be_begun_by_the_prompt_or_stand_in_tags_or_end_a_chat(load):
    user = {"role": "user", "content": "Where?"}
    begun = load([{"prompt": [user, {"role": "assistant", "content": "{"}], "answer": {"a": 1}}], rewards=JSON)
    assert await rewards(begun, ['"a": 1}'], ['{"a": 1}']) == [1, 0]
    tagged = load([{"prompt": "Where?", "answers": [{"a": 1}, {"a": 2}]}], rewards=JSON, answer_tag="j")
    assert await rewards(tagged, ['Not {"a": 3}: <j>{"a": 2}</j>'], ['{"a": 1}']) == [1, 0]
    chat = load([{"messages": [user, {"role": "assistant", "content": '{"a": 1}'}]}], rewards=JSON)
    assert await rewards(chat, ['{"a": 1}']) == [1]


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ("Oslo", "does not start with"),
        ([1, 2], "does not start with"),
        ('{"a": }', "Expecting value at character 7"),
        ('{"a": 1, "a": 2}', 'the key "a" twice'),
        ("{} {}", "more text follows"),
        ('{"a": "\\ud800"}', "surrogates"),
        (None, "no answer"),
    ],
)
def test_an_answer_that_is_no_object_is_refused_with_its_line(answer, reason, load):
    with pytest.raises(ValueError, match=f"line 2: .*{reason}"):
        load([{"text": "a", "answer": {}}, {"text": "b", "answer": answer}], rewards=JSON)


def test_an_object_under_another_reward_points_to_this_one(load):
    with pytest.raises(ValueError, match="json = 1"):
        load(ROWS, answer_column="slots")
