"""`@ FILE` and dotted flags, beside a command's own options."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from click.shell_completion import BashComplete

from rl.cli import main
from rl_core.config.foreign import hosted
from rl_core.errors import InputError
from support.runs import ROOT

CONFIG = str(ROOT / "configs/gsm8k.toml")


@pytest.fixture
def resolved(capsys):
    def resolve(line):
        main.run(["config", *shlex.split(line.replace("CONFIG", shlex.quote(CONFIG)))])
        return json.loads(capsys.readouterr().out)

    return resolve


@pytest.mark.parametrize(
    "line",
    [
        "@ CONFIG --max-steps 7 --json",
        "--json --max_steps=7 @CONFIG",
        "--max-steps 1 @ CONFIG --json --max-steps 7",
        "--wandb --json @ CONFIG --max-steps 7",
    ],
)
def test_files_flags_and_options_come_in_any_order(line, resolved):
    config = resolved(line)
    assert (config["max_steps"], config["env"][0]["id"]) == (7, "gsm8k")


def test_a_value_may_look_like_an_option(resolved):
    config = resolved("@ CONFIG --name -the-end --eval.num-examples -1 --slurm.args '-hold --json' --json")
    assert (config["name"], config["eval"]["num_examples"]) == ("-the-end", -1)
    assert config["slurm"]["args"] == ["-hold", "--json"]
    assert resolved("--json @ CONFIG --inference.args --json-logs")["inference"]["args"] == ["--json-logs"]


def test_a_flag_may_come_first_and_its_value_may_hold_an_h(monkeypatch):
    launched = []
    monkeypatch.setattr("rl.launch.launcher.launch", lambda config, *_: launched.append(config.name))
    main.run(["--name", "-the-end", "@", CONFIG])
    assert launched == ["-the-end"]


def test_eval_tells_its_environment_and_short_options_from_settings(monkeypatch, tmp_path):
    asked = []

    def evaluate_models(config, request, progress_on_stderr):
        asked.append((config.env[0].id, config.sampling.max_tokens, request.models, request.num_examples))
        return [], tmp_path

    monkeypatch.setattr("rl.eval.evaluate.evaluate_models", evaluate_models)
    main.run(shlex.split("eval wordle --wandb -m a --model b -n -1 --sampling.max-tokens 9"))
    main.run(shlex.split("eval --sampling.max-tokens 9 -n=-1 -ma -m b wordle"))
    assert asked == [("wordle", 9, ("a", "b"), -1)] * 2
    main.run(shlex.split("eval wordle -m @cf/llama --sampling.max-tokens 9 --trust-remote-code -n8"))
    assert asked[-1] == ("wordle", 9, ("@cf/llama",), 8)


@pytest.mark.parametrize("command", ["", "eval", "plan", "doctor", "compare", "trainer"])
def test_another_tools_key_is_not_taken_for_a_misspelt_option(command):
    for key in [*hosted.RENAMED, *hosted.IGNORED, *hosted.REFUSED]:
        more = ["--vary", "name=a,b"] if command == "compare" else []
        with pytest.raises(InputError, match=r"nowhere\.toml: No such file"):
            main.run([*command.split(), "@", "nowhere.toml", f"--{key}", "1", *more])


def complete(line):
    """Returns what the shell is offered for the last word of the line. "<file>" stands for the names of files."""
    *words, incomplete = line.split(" ")
    items = BashComplete(main.tree, {}, "rl", main.COMPLETION_VARIABLE).get_completions(words, incomplete)
    return [item.value if item.type == "plain" else f"<{item.type}>" for item in items]


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("e", ["eval", "export", "env"]),
        ("env i", ["init", "install"]),
        ("loss replay RUN --l", ["--loss"]),
        ("--ver", ["--version"]),
        ("--he", ["--help"]),
        ("--res", ["--resume", "--resume-if-any"]),
        ("--resume ", ["<file>"]),
        ("@ ", ["<file>"]),
        ("@ a.toml @ conf", ["<file>"]),
        ("plan ", ["@"]),
        ("plan @ ", ["<file>"]),
        ("eval @ ", ["<file>"]),
        ("compare --seeds 2 @ conf", ["<file>"]),
        ("@ a.toml --start-from out", ["<file>"]),
        ("@ a.toml --sampling.max", ["--sampling.max-tokens"]),
        ("@ a.toml --max-steps 3 --learning_r", ["--learning-rate"]),
        ("sft @ a.toml --env.2.i", ["--env.2.id"]),
        ("plan @ a.toml --gpu", ["--gpus", "--gpu-memory"]),
        ("eval gsm8k --mod", ["--model"]),
        ("eval gsm8k --split t", ["train"]),
        ("export RUN --m", ["--merge"]),
        ("submit @ a.toml --dry", []),
    ],
)
def test_completion(line, offered):
    assert complete(line) == offered


def test_the_first_word_is_a_command_or_a_config():
    assert set(complete("")) == {"@", *main.COMMANDS}


def test_bash_completes_with_the_script_that_rl_prints():
    script = """
        eval "$(_RL_COMPLETE=bash_source rl)"
        COMP_WORDS=(rl plan @ a.toml --lora.al) COMP_CWORD=4
        _rl_completion rl
        echo "${COMPREPLY[@]}"
    """
    variables = os.environ | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    assert subprocess.check_output(["bash", "-c", script], env=variables, text=True) == "--lora.alpha\n"
