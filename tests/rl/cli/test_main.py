import json
import subprocess
import sys
import tomllib

import pytest

from rl_core.config.keys import all_fields
from support.runs import ROOT, rl


def test_help_explains_every_key():
    text = " ".join(rl("--help").stdout.split())
    for key, field in all_fields():
        assert field.description, key
        assert "".join(field.description.split()) in text.replace(" ", "")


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
        "import orchestrator.generation.chat_template as chat\n"
        "chat.import_transformers_without_torch()\n"
        "chat.Chat(sys.argv[1]).text_ids('Hi')\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tiny()], text=True) == "False\n"


def test_ctrl_c_during_the_imports_ends_it_quietly():
    program = (
        "import builtins, signal; from rl.__main__ import main; "
        "builtins.__import__ = lambda *_: signal.raise_signal(signal.SIGINT); main()"
    )
    assert rl(command=[sys.executable, "-c", program], status=130).stderr == "interrupted.\n"
