import sys

import pytest

from orchestrator.worker.loading import explain, load_environment, load_examples
from orchestrator.worker.protocol import Load
from rl_core.errors import InputError
from support import scripted

SOURCE = """
import verifiers as vf
from datasets import Dataset

def load_environment(question="mine"):
    return vf.SingleTurnEnv(dataset=Dataset.from_list([{"question": question}]), rubric=vf.Rubric())
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("my_env", "gsm8k", "given", "some_task"):
        sys.modules.pop(name, None)


def write(path, source=SOURCE):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)


def first_question(env, warn=pytest.fail):
    return load_environment(env, warn).runner.examples("train")[0]["prompt"][-1]["content"]


@pytest.mark.parametrize(
    ("file", "id"),
    [
        ("tasks/my_env.py", "tasks/my_env.py"),
        ("tasks/my_env/my_env.py", "tasks/my_env"),
        ("tasks/my_env/__init__.py", "tasks/my-env"),
        ("environments/my_env/my_env.py", "my-env"),
        ("environments/gsm8k.py", "gsm8k"),  # the user's own wins over the bundled one
        ("json.py", "json.py"),
    ],
)
def test_an_id_is_found_as_a_path_or_under_environments(file, id, tmp_path):
    write(tmp_path / file)
    assert first_question(Load(id=id, args={"question": "given"})) == "given"


def test_a_bundled_environment_stands_in_for_a_hub_package_with_a_warning():
    warnings = []
    assert "Which" in first_question(Load(id="primeintellect/one-word"), warnings.append)
    assert "not the same one" in warnings[0]


def test_an_installed_package_must_have_the_version_asked_for(tmp_path):
    write(tmp_path / "site/some_task.py")
    write(tmp_path / "site/some_task-1.2.dist-info/METADATA", "Name: some-task\nVersion: 1.2\n")
    sys.path.append(str(tmp_path / "site"))
    assert first_question(Load(id="owner/some-task", version="1.2")) == "mine"
    with pytest.raises(InputError, match=r"1\.3 is asked for, but the installed version is 1\.2"):
        first_question(Load(id="owner/some-task", version="1.3"))


@pytest.mark.parametrize(
    ("env", "source", "message"),
    [
        (Load(id="gsm8"), "", 'Did you mean "gsm8k"'),
        (Load(id="owner/gsm8k"), "", "rl env install owner/gsm8k"),
        (Load(id="missing.py"), "", "no such file"),
        (Load(id="given.py"), "", "defines no load_environment"),
        (Load(id="given.py"), "import not_installed", 'needs the module "not_installed"'),
        (
            Load(id="given.py"),
            "import verifiers as vf; vf.load_environment('not-there')",
            'needs the module "not_there"',
        ),
        (Load(id="given.py"), "import os; os.environ['JUDGE_API_KEY']", "Set JUDGE_API_KEY in your shell"),
        (Load(id="wordle", args={"max_turns": "six"}), "", "max_turns = 'six': Input should be a valid integer"),
        (Load(id="given.py"), "def load_environment(): pass", "returned NoneType"),
        (Load(id="given.py"), "def load_environment(size): pass", "size"),
        (Load(id="given.py", args={"questoin": ""}), SOURCE, 'Did you mean "question"'),
    ],
)
def test_what_cannot_be_loaded_is_explained(env, source, message, tmp_path):
    write(tmp_path / "given.py", source)
    with pytest.raises(Exception) as caught:
        first_question(env)
    assert message in explain(caught.value)


@pytest.mark.parametrize(("threads", "reward", "warned"), [(None, 1, True), (False, 1, False), (True, 0, False)])
async def test_a_grader_that_would_go_wrong_in_a_thread_stays_on_the_main_one(threads, reward, warned, tmp_path):
    grader = """
import sqlite3
database = sqlite3.connect(":memory:")

def grade(completion):
    try:
        return database.execute("select 1").fetchone()[0]
    except Exception:
        return 0
"""
    write(tmp_path / "given.py", grader + SOURCE.replace("vf.Rubric()", "vf.Rubric(funcs=[grade])"))
    warnings = []
    runner = load_environment(Load("given.py", threads=threads), warnings.append).runner
    (outcome,) = await runner.run_group(runner.examples("train")[0], [scripted.model(["Hi"])], pytest.fail)
    assert (outcome.reward, bool(warnings)) == (reward, warned)


def test_a_file_that_is_only_evaluated_says_how_much_of_it_is_used(tmp_path, capsys):
    write(tmp_path / "test.csv", "question,answer\n" + "".join(f"q{n},1\n" for n in range(50)))
    load = Load("dataset", {"path": "test.csv"}, splits=["eval"])
    load_examples(load_environment(load, pytest.fail), load, pytest.fail)
    assert "4 of the file's 50 rows" in capsys.readouterr().out


def test_an_environments_own_sampling_args_are_not_ignored_silently(tmp_path):
    write(tmp_path / "given.py", SOURCE.replace("rubric=", "sampling_args={'stop': ['x']}, rubric="))
    warnings = []
    first_question(Load("given.py"), warnings.append)
    assert "sampling_args (stop) are not used" in warnings[0]


def test_the_fingerprints_follow_the_code_and_the_data_but_not_the_comments(tmp_path):
    def fingerprints(source, helper="LIMIT = 1"):
        write(tmp_path / "given.py", "import own_helper\n" + source)
        write(tmp_path / "own_helper.py", helper)
        sys.modules.pop("own_helper", None)
        load = Load("given.py")
        return load_examples(load_environment(load, pytest.fail), load, pytest.fail)[1].fingerprints

    first = fingerprints(SOURCE)
    assert fingerprints("# A remark.\n" + SOURCE) == first
    edited = fingerprints(SOURCE, "LIMIT = 22")
    assert (edited["source"] != first["source"], edited["train"]) == (True, first["train"])
    assert fingerprints(SOURCE.replace('{"question":', '{"answer": "1", "question":'))["train"] != first["train"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (SOURCE + "# no <think> here", False),
        (SOURCE + "TAG = '</think>'", True),
        (SOURCE.replace("vf.Rubric()", "vf.Rubric(parser=vf.ThinkParser())"), True),
    ],
    ids=["a comment", "its source", "its parser"],
)
def test_an_environment_that_looks_for_the_thinking_block_is_recognised(source, expected, tmp_path):
    write(tmp_path / "given.py", source)
    assert load_environment(Load("given.py"), pytest.fail).looks_for_thinking == expected
