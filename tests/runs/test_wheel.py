import os
import shutil
import subprocess
import sys

import pytest

from support.runs import ROOT, WITHOUT_GPU, rl, write_config

LOSS = """from trainer.losses import LossBatch

def plain(batch: LossBatch):
    return -batch.advantages * batch.logprobs
"""


@pytest.mark.skipif(not shutil.which("uv"), reason="uv builds the wheel")
def test_the_wheel_trains_beside_files_named_like_its_packages(tiny, tmp_path):
    site = tmp_path / "site"
    subprocess.run(["uv", "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
    install = ["uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable, "--target", site]
    subprocess.run([*install, *tmp_path.glob("*.whl")], check=True)
    for name in ("trainer", "inference", "orchestrator", "rl"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a file of the user was imported')")
    variables = WITHOUT_GPU | {"PYTHONPATH": str(site)}
    where = [sys.executable, "-P", "-c", "import trainer; print(trainer.__file__)"]
    assert subprocess.check_output(where, env=os.environ | variables, text=True).startswith(str(site))

    (tmp_path / "mine.py").write_text(LOSS)
    settings = {"max_steps": 1, "max_seq_len": 256, "env": [{"id": "one-word"}], "loss": {"name": "mine.py:plain"}}
    arguments = write_config(tmp_path, tiny(), **settings)
    rl(*arguments, cwd=tmp_path, variables=variables, command=[site / "bin/rl"])
    assert (tmp_path / "run/final/adapter_model.safetensors").exists()
