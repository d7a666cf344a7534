"""Follows docs/tutorial.md as its reader would, with the real model, and checks what the text claims."""

import csv
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass

import click
import pytest

from rl.cli import main
from rl_core.config.load import merge_sources
from rl_envs.dataset import load_environment
from support.runs import ROOT, WITHOUT_GPU

TUTORIAL = ROOT / "docs/tutorial.md"
FILES = ROOT / "configs/tutorial"
RL = "uv run rl"
STEP_LINE = re.compile(
    r"step +\d+/\d+  reward (?P<reward>[\d.]+)  length \d+ \(\d+% cut\)  flat (?P<flat>\d+)%  "
    r"[\d.]+ s( \((trainer|inference) waited [\d.]+\))?  [\d,]+ tok/s  MFU \d+%(  [\d:]+ left)?"
)
LAST_LINE = re.compile(
    r'done: (?P<finding>[^;]+); accuracy on (?P<examples>\d+) held-out examples of "dataset": '
    r"(?P<before>[\d.]+)% before, (?P<after>[\d.]+)% after, difference \S+ \(95%: (?P<low>\S+)% to \S+\)"
)


@dataclass
class Command:
    language: str  # "sh" or "python"
    code: str
    shown_output: str


def read_commands():
    """Returns the tutorial's shell commands and scripts in order, each with the output that is shown under it."""
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    commands = []
    for language, text in blocks:
        if language in ("sh", "python"):
            commands.append(Command(language, text, shown_output=""))
        elif language == "text":
            commands[-1].shown_output = text
    return commands


def run(command, folder):
    is_script = command.language == "python"
    words = ["uv", "run", "python", "-c", command.code] if is_script else shlex.split(command.code)
    done = subprocess.run(words, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"{command.code}--- output\n{done.stdout}--- end")  # `pytest -rP` shows this, to paste into the tutorial
    assert done.returncode == 0
    return done.stdout


def read_rows():
    return list(csv.DictReader((FILES / "cities.csv").read_text("utf-8").splitlines()))


def check_the_table(output):
    assert output.splitlines()[0] == "city,country,country_name"


def check_the_eval(output):
    assert "32 examples, 256 rollouts" in output
    assert int(re.search(r"signal in (\d+)% of groups", output)[1]) > 10
    assert "verdict: learnable" in output
    assert "likely cause: wrong" in output


def check_the_run_that_learns(output):
    assert "weight-sync check passed" in output
    assert "adapter: outputs/countries/final" in output
    rewards = [float(step["reward"]) for step in STEP_LINE.finditer(output)]
    assert rewards[-1] > rewards[0]
    score = LAST_LINE.search(output)
    assert (score["finding"], int(score["examples"])) == ("the model improved", 32)
    assert "warning" not in output
    assert float(score["before"]) < 20
    assert float(score["after"]) > 70
    assert float(score["low"]) > 30


def check_the_run_with_the_wrong_column(output):
    assert "warning: baseline" in output
    assert "verdict: too_hard" in output
    assert {(step["reward"], step["flat"]) for step in STEP_LINE.finditer(output)} == {("0.000", "100")}
    assert re.search(r"\(expected '[A-Z]{2}', reward 0\)", output)
    assert LAST_LINE.search(output)["finding"].startswith("no step had a gradient")
    assert float(LAST_LINE.search(output)["after"]) == 0


def check_the_rollouts(output):
    replies_and_answers = re.findall(r"reply '(.*)', answer '([A-Z]{2})', reward 0\.0", output)
    assert len(replies_and_answers) == 6
    names_and_codes = {(row["country_name"], row["country"]) for row in read_rows()}
    assert names_and_codes & set(replies_and_answers), "a right reply must be among those that earned nothing"


def check_the_export(output):
    assert float(re.search(r"logprobs differ from the trained model's by ([^;]+);", output)[1]) < 1e-3
    assert "wrote the merged model of step 20 to outputs/country-model" in output


def check_the_exported_models_replies(output):
    replies = dict(re.findall(r"^(\w+) -> (.*?)\.?$", output, re.MULTILINE))
    assert replies == {"Kanazawa": "Japan", "Montpellier": "France", "Dortmund": "Germany"}
    assert replies.keys().isdisjoint(row["city"] for row in read_rows())


CHECKS = [  # one for each of the tutorial's commands, in its order
    check_the_table,
    check_the_eval,
    check_the_run_that_learns,
    check_the_run_with_the_wrong_column,
    check_the_rollouts,
    check_the_export,
    check_the_exported_models_replies,
]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_tutorials_commands_do_what_it_says(source, monkeypatch, tmp_path):
    """In a new project, which has only what `uv add` installs. The git URL gives the last commit."""
    for name in ("OMP_NUM_THREADS", "PYTHONPATH", "FORKSERVER", "VIRTUAL_ENV"):  # which serve the other tests
        monkeypatch.delenv(name, raising=False)
    for name, value in WITHOUT_GPU.items():
        monkeypatch.setenv(name, value)
    requirement = f"tercet-rl @ git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(["uv", "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    (project := tmp_path / "project").mkdir()
    for words in (
        ["init", "--bare", "--python", sys.executable],
        ["add", "--quiet", requirement],
        ["run", "rl", "setup"],
    ):
        subprocess.run(["uv", *words], cwd=project, check=True)
    for command, check in zip(read_commands(), CHECKS, strict=True):
        check(run(command, project))


@pytest.mark.tier(1)
def test_the_output_that_the_tutorial_shows_passes_the_same_checks():
    """So when a message is reworded and its check follows, the tutorial must follow too."""
    for command, check in zip(read_commands(), CHECKS, strict=True):
        check(command.shown_output)


@pytest.mark.tier(1)
def test_the_tutorial_shows_its_config_as_it_is():
    assert f"```toml\n{(FILES / 'countries.toml').read_text('utf-8')}```" in TUTORIAL.read_text("utf-8")


@pytest.mark.tier(1)
def test_the_tutorials_configs_and_flags_load(monkeypatch):
    parsed = []
    monkeypatch.setattr(click.Command, "invoke", lambda _, ctx: parsed.append(ctx.params))  # nothing is run
    monkeypatch.chdir(ROOT)
    for command in read_commands():
        if command.code.startswith(RL):
            main.run(shlex.split(command.code.removeprefix(RL)))

    configs = [merge_sources(params["arguments"].sources()) for params in parsed if "arguments" in params]
    assert len(configs) == 3
    for loaded in configs:
        assert not loaded.notices
        assert not loaded.blockers
        environment = load_environment(**loaded.config.env[0].args)
        assert len(environment.get_dataset()) == 157
        assert len(environment.get_eval_dataset()) == 37
