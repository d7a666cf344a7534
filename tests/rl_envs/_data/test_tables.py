"""The one reader of tables, through the `dataset` environment: formats, layouts and the held-out split."""

import json
import random

import datasets
import openpyxl
import pandas
import pytest

from rl_envs.dataset import load_environment

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "4"}


def pairs(examples):
    return [(row["prompt"][-1]["content"], row["answer"]) for row in examples]


CLEAN = 'question,answer\n"Say 1, 2; then?",3\nCafé?,007\n'
ROWS = [{"question": "Say 1, 2; then?", "answer": "3"}, {"question": "Café?", "answer": "007"}]
EXPECTED = [("Say 1, 2; then?", "3"), ("Café?", "007")]


@pytest.mark.parametrize(
    ("text", "name", "args"),
    [
        (CLEAN, "a.csv", {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), "a.CSV", {}),
        (f"```csv\n{CLEAN}```\n", "a.csv", {}),
        (CLEAN.encode("utf-16"), "a.csv", {}),
        (CLEAN.encode("cp1252"), "a.csv", {"encoding": "cp1252"}),
        ('Question ; ANSWER\n"Say 1, 2; then?"; 3\n;\n\nCafé?;007', "a.csv", {}),
        ("My questions, March\t\n\nid\tPrompt\tTarget\t\n1\tSay 1, 2; then?\t3\t\n2\tCafé?\t007\t\n", "a.tsv", {}),
        (
            '\ufeff{"Question": "Say 1, 2; then?", "answer": 3.0}\r\n\r\n{"question": "Café?", "answer": "007"}',
            "a.jsonl",
            {},
        ),
        (json.dumps(ROWS), "a.json", {}),
        (pandas.DataFrame(ROWS).to_json(), "a.json", {}),
        (json.dumps({"train": [], "test": ROWS}), "a.json", {"split": "test"}),
        ("| question | answer |\n|---|---|\n| Say 1, 2; then? | 3 |\n| Café? | 007 |", "a.csv", {}),
        (json.dumps({"version": 1, "data": ROWS}, indent=2), "a.json", {}),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(text, name, args, load):
    assert pairs(load(text, name, **args).dataset) == EXPECTED


def test_excel_parquet_and_a_datasets_folder_read_the_same(load, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in (["My questions"], [], ["Question", "Answer"], ["Say 1, 2; then?", 3.0], ["Café?", 7]):
        sheet.append(row)
    sheet["B5"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    (tmp_path / "folder").mkdir()
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "folder/train.parquet")
    for name in ("a.xlsx", "folder/train.parquet", "folder"):
        assert pairs(load(None, name).dataset) == EXPECTED


def test_a_float32_answer_is_read_as_it_was_written(load, tmp_path):
    pandas.DataFrame({"question": ["a"], "answer": pandas.array([0.1], "float32")}).to_parquet(tmp_path / "a.parquet")
    assert pairs(load(None, "a.parquet").dataset) == [("a", "0.1")]


def test_a_hub_name_goes_to_the_hub_and_a_mistyped_path_does_not(monkeypatch, tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    asked = []

    def load_dataset(name, subset, split):
        asked.append((name, subset, split))
        return datasets.Dataset.from_list([{"text": f"Fine {split}", "label": 1}], features)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.chdir(tmp_path)
    environment = load_environment("owner/reviews", eval_split="test")
    assert pairs(environment.dataset) + pairs(environment.eval_dataset) == [
        ("Fine train", "good"),
        ("Fine test", "good"),
    ]
    (tmp_path / "data").mkdir()
    for name in ("data/train", "dta/train.csv"):
        with pytest.raises(OSError, match="No such file"):
            load_environment(name)
    assert sorted(asked) == [("owner/reviews", None, "test"), ("owner/reviews", None, "train")]


@pytest.mark.parametrize(
    ("data", "args", "expected"),
    [
        ("question,A,B,C,D,answer\nWhich?,w,x,y,z,B", {}, ("Which?\n\nA. w\nB. x\nC. y\nD. z", "B")),
        ([{"question": "Which?", "choices": ["w", "x"], "answer": "x"}], {}, ("Which?\n\nA. w\nB. x", "B")),
        ("instruction,input,output\nTranslate,chat,cat", {}, ("Translate\n\nchat", "cat")),
        ("question,context,answer\nWho?,Ada did.,Ada", {}, ("Ada did.\n\nWho?", "Ada")),
        ([{"question": "Who?", "context": "Ada", "answers": {"text": ["Ada"]}}], {}, ("Ada\n\nWho?", "Ada")),
        ("question,a,b,answer,ground_truth\nAdd 1 and 1,1,1,2,two", {}, ("Add 1 and 1", "2")),
        (
            [{"question": "Sky?", "choices": {"text": ["red", "blue"], "label": ["B", "A"]}, "answerKey": "A"}],
            {},
            ("Sky?\n\nA. red\nB. blue", "B"),
        ),
        ('{"question": "Version?", "answer": 1.10}', {"name": "a.jsonl"}, ("Version?", "1.10")),
        ("q,Price ($),answer\nCheap?,5,yes", {"prompt_template": "{q} {Price ($)}"}, ("Cheap? 5", "yes")),
        ("text,label\nFine,good", {}, ("Fine", "good")),
        ("problem,solution,answer\nTwo?,Add 1 and 1.,2", {}, ("Two?", "2")),
        (f'prompt,answer\n"{[USER]}",4', {}, ("Hi", "4")),
        (f'prompt,answer\n"[{REPLY}\n {USER}]",4', {}, ("Hi", "4")),
        ('prompt,answer\n"' + json.dumps([USER]).replace('"', '""') + '",4', {}, ("Hi", "4")),
        ([{"prompt": [USER], "reward_model": {"ground_truth": "4"}, "ability": "math"}], {}, ("Hi", "4")),
        ([{"messages": [USER, REPLY]}], {}, ("Hi", "4")),
        ([{"messages": [USER, REPLY], "answer": "2"}], {}, ("4", "2")),
        ("question,answers\nWhere?,\"['Paris', 'Paris, France']\"", {}, ("Where?", "Paris")),
        ("question,answer\nSort,\"['a', 'b']\"", {"answer_column": "answer"}, ("Sort", "['a', 'b']")),
        (
            [{"Title": "{body}", "meta": {"body": "B"}, "y": {"z": 1}}],
            {"prompt_template": "{title}: {meta.body} \\boxed{} {{x}}", "answer_column": "y.z"},
            ("{body}: B \\boxed{} {x}", "1"),
        ),
    ],
)
def test_the_common_layouts_need_no_settings(data, args, expected, load):
    assert pairs(load(data, **args).dataset) == [expected]


@pytest.mark.parametrize(
    ("data", "column"),
    [
        ("instruction,review,label\nRate it,Fine,good", "review"),
        ("question,text,answer\nWho?,Ada did.,Ada", "text"),
        ("question,explanation,answer\nWho?,It was Ada.,Ada", "explanation"),
    ],
)
def test_any_other_column_stays_out_of_the_prompt_and_is_named(data, column, load):
    assert "\n" not in pairs(load(data).dataset)[0][0]
    assert f'does not see these columns: "{column}"' in load.notices[0]


@pytest.mark.parametrize(
    ("args", "lines", "warnings"),
    [
        ({}, 0, 1),
        ({"answer_column": "label"}, 1, 0),
        ({"prompt_column": "text"}, 1, 0),
        ({"prompt_column": "text", "answer_column": "label"}, 0, 0),
        ({"prompt_template": "Rate: {text}", "answer_column": "label"}, 0, 0),
    ],
)
def test_a_user_who_names_the_columns_is_not_warned_of_the_others(args, lines, warnings, load):
    load("text,topic,label\nFine,food,good", **args)
    assert (len(load.notices) - len(load.warnings), len(load.warnings)) == (lines, warnings)


def test_stray_quotes_in_a_tsv_swallow_no_row(load):
    text = 'question\tanswer\n"Open\t1\nTwo\t2\nSix inches: 6"\t3\n"Say ""hi"""\t4\n'
    assert [prompt for prompt, _ in pairs(load(text, "a.tsv").dataset)] == [
        '"Open',
        "Two",
        'Six inches: 6"',
        'Say "hi"',
    ]
    with pytest.raises(ValueError, match="line 2: a quote opens a cell"):
        load(text + '"Two\nlines"\t5\n', "a.tsv")
    assert pairs(load('question\tanswer\n"Two\nlines"\t5\n', "a.tsv").dataset) == [("Two\nlines", "5")]


@pytest.mark.parametrize(
    ("data", "args", "message"),
    [
        (CLEAN.encode("cp1252"), {}, 'not UTF-8.*encoding = "cp1252"'),
        ("", {}, "is empty"),
        ("question,answer\n", {}, "is empty"),
        ("q;a\n1;2", {}, 'no prompt under .* The columns are: "q", "a"'),
        ("question,gold\n1,2", {}, 'no answer.* The columns are: "question", "gold"'),
        (CLEAN + "One, two?,3", {}, "line 4: more cells than the header"),
        (CLEAN + '"Open,3\nNext,4', {}, "line 4: unexpected end of data"),
        (CLEAN + "Why?,", {}, "line 4: no answer"),
        ("prompt,question,answer\na,b,c", {}, "Set prompt_column"),
        ("question,answer,Answer\na,b,c", {}, "could be meant"),
        ("instruction,review,label\nRate it,Fine,good\nRate it,Poor,bad", {}, 'same prompt.*"review"'),
        ("question;answer\nHalf of 3?;1,5", {"rewards": {"numeric": 1}}, 'line 2: the answer "1,5" is not a plain'),
        ("question;answer\nHow far?;1,200", {"rewards": {"numeric": 1}}, "thousands or decimals"),
        (CLEAN, {"answer_column": "answr"}, '"answr", which is not there. The columns are: "question", "answer"'),
        (CLEAN, {"prompt_template": "{questoin}"}, '"questoin", which is not there'),
        (CLEAN, {"prompt_template": "{question} {answer}"}, "would show the answer"),
        ("question,answer\nWhere?,\"['Paris', 'Rome']\"", {}, 'name the column "answers"'),
        ([{"question": "Which?", "choices": ["2", "1"], "answer": 1}], {}, "from 0 or from 1"),
        (CLEAN, {"eval_split": "test"}, 'no split "test"'),
        ([{"question": "a", "answer": None, "response": "c"}], {}, "line 1: no answer"),
        (
            [{"question": "a", "answer": "b", "response": "c"}, {"question": "a", "response": "c"}],
            {},
            'has no "answer"',
        ),
        ([{"question": "Sort 2, 1", "answer": [1, 2]}], {}, 'name the column "answers"'),
        ("not a workbook", {"name": "a.xlsx"}, "cannot be read as an Excel workbook"),
        ('[\n{"question": "a"', {"name": "a.json"}, "It must be a JSON array"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(data, args, message, load):
    with pytest.raises(ValueError, match=message):
        load(data, **args)


def held_out(load, numbers, **args):
    environment = load(
        [{"id": at, "question": f"q{n}", "answer": at} for at, n in enumerate(numbers)], eval_fraction=0.1, **args
    )
    train, held = (
        {prompt.rpartition("q")[2] for prompt, _ in pairs(rows)}
        for rows in (environment.dataset, environment.eval_dataset)
    )
    assert not train & held
    return held


def test_a_rows_side_depends_on_its_own_inputs_alone(load):
    first = held_out(load, range(1000))
    assert 70 < len(first) < 130
    assert held_out(load, range(1001)) - {"1000"} == first
    assert held_out(load, random.Random(0).sample([*range(1000)] * 2, 2000)) == first
    assert held_out(load, range(1000), prompt_template="Answer this: {question}", system_prompt="Be brief.") == first


@pytest.mark.parametrize(
    "args",
    [
        {"prompt_template": "{question}"},
        {"prompt_template": "{hint} {question} {context}"},
        {"prompt_column": "question"},
    ],
)
def test_the_columns_that_a_prompt_shows_move_no_row(args, load):
    rows = [{"question": f"q{n}", "context": f"c{n}", "hint": f"h{n}", "answer": n} for n in range(300)]
    usual, other = (load(rows, eval_fraction=0.1, **each).eval_dataset["answer"] for each in ({}, args))
    assert list(usual) == list(other)


def test_a_training_row_that_the_eval_file_has_is_not_trained_on(load, tmp_path):
    (tmp_path / "eval.csv").write_text("question,answer\nCAFÉ?,7\nNew?,1\n")
    assert pairs(load(CLEAN, eval_path=str(tmp_path / "eval.csv")).dataset) == EXPECTED[:1]
