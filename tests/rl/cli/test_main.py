import json
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import version

import click
import pytest

from rl.cli import main
from rl_core.config.keys import all_fields
from rl_core.errors import InputError
from support.runs import ROOT, rl


def test_help_explains_every_key():
    text = " ".join(rl("--help").stdout.split())
    for key, field in all_fields():
        assert field.description, key
        assert "".join(field.description.split()) in text.replace(" ", "")


def test_help_names_every_exit_status(capsys):
    main.run(["-h"])
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Exit status")]
    assert re.findall(r"\d+", line) == ["0", "1", "2", "3", "130"]


def test_help_imports_no_launcher_no_torch_and_no_other_command():
    code = "import sys; from rl.cli.main import run; run(['--help']); print(*sys.modules, file=sys.stderr)"
    imported = rl(command=[sys.executable, "-c", code]).stderr.split()
    assert "rl.cli.commands.train" in imported
    assert not {"torch", "rl.launch.launcher", "rl.cli.commands.eval", "aiohttp", "huggingface_hub"} & set(imported)


@pytest.mark.parametrize("words", [*main.COMMANDS, "env init", "env install", "loss check", "loss replay"])
def test_every_command_has_its_own_help(words, capsys):
    main.run([*words.split(), "--help"])
    assert capsys.readouterr().out.startswith(f"Usage: rl {words} ")


def test_help_after_a_config_is_that_of_rl(capsys):
    main.run(["@", "a.toml", "--help"])
    assert capsys.readouterr().out.startswith("Usage: rl @ FILE")


def test_the_version_is_printed_alone(capsys):
    main.run(["--version"])
    assert capsys.readouterr().out == version("tercet-rl") + "\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name a config"),
        ("sft", "name a config"),
        ("evl gsm8k", 'unknown command "evl". Did you mean "eval"?'),
        ("train @ CONFIG", 'unknown command "train". Write: rl @ FILE'),
        ("resume outputs/a", "Write: rl --resume RUN"),
        ("loss chek grpo", "Did you mean 'check'?"),
        ("loss", "name a command"),
        ("a.toml", "Write: rl @ a.toml"),
        ("plan a.toml", "Write: rl plan @ a.toml"),
        ("@", "@ must be followed by a config file"),
        ("@ CONFIG stray", 'unexpected argument "stray".\nSee rl --help.'),
        ("@ CONFIG --dryrun", "Did you mean '--dry-run'?"),
        ("@ CONFIG --dry_run", "Did you mean '--dry-run'?"),
        ("@ CONFIG --max-step 3", 'Did you mean "max_steps"?'),
        ("@ CONFIG --sampling.max-token 3", 'Did you mean "max_tokens"?'),
        ("plan @ CONFIG --gpu-memroy 80", "Did you mean '--gpu-memory'?\nSee rl plan --help."),
        ("export RUN --output a --merg", "Did you mean '--merge'?"),
        ("export RUN", "--output DIR, or --push NAME"),
        ("submit @ CONFIG --dry-run", "a job takes neither"),
        ("compare @ CONFIG", "say what to vary"),
        ("compare RUN --reach nan", "give a finite reward"),
    ],
)
def test_a_wrong_command_line_is_refused_with_advice(line, message):
    words = [str(ROOT / "configs/gsm8k.toml") if word == "CONFIG" else word for word in line.split()]
    with pytest.raises(InputError, match=re.escape(message)):
        main.run(words)


def documented_command_lines():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for block in re.findall(r"```(?:\w*)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
            yield from re.findall(r"^(?:\$ |\w+=\S+ )?(?:uv run )?rl ([^|>\n]*)", block.replace("\\\n", ""), re.M)


def test_every_command_line_in_the_docs_is_understood(monkeypatch):
    monkeypatch.setattr(click.Command, "invoke", lambda *_: None)  # each line is parsed, and nothing is run
    lines = list(documented_command_lines())
    assert len(lines) > 30
    for line in lines:
        main.run(shlex.split(line, comments=True))


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.name)
def test_rl_config_prints_each_bundled_config_without_a_warning(path):
    done = rl("config", "@", path, "--max-steps", 7)
    assert (tomllib.loads(done.stdout)["max_steps"], done.stderr) == (7, "")


def test_rl_config_prints_json():
    assert json.loads(rl("config", "@", ROOT / "configs/gsm8k.toml", "--json").stdout)["env"][0]["id"] == "gsm8k"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--model HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("--sampling.temperature 0", "Use at least 0.01"),
        ("--trainer.machines 2", "spans machines"),
        ("--model ./nowhere", "no such folder"),
        ("--device cuda", "no GPU"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(tmp_path, flags, message):
    done = rl("@", ROOT / "configs/gsm8k.toml", *flags.split(), cwd=tmp_path, status=2)
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_neither_the_front_door_nor_the_orchestrator_imports_torch(tiny):
    code = (
        "import sys, rl.cli.main, rl.launch.launcher, orchestrator.__main__\n"
        "import orchestrator.chat.template as chat\n"
        "chat.import_transformers_without_torch()\n"
        "chat.ChatTemplate(sys.argv[1]).text_ids('Hi')\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tiny()], text=True) == "False\n"


def test_ctrl_c_during_the_imports_ends_it_quietly():
    program = (
        "import builtins, signal; from rl.__main__ import main; "
        "builtins.__import__ = lambda *_: signal.raise_signal(signal.SIGINT); main()"
    )
    assert rl(command=[sys.executable, "-c", program], status=130).stderr == "interrupted.\n"
