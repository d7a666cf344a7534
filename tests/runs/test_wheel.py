import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rl_checks import reference
from support.runs import ROOT, WITHOUT_GPU, rl

LOSS = """from trainer.losses import LossBatch

def plain(batch: LossBatch):
    return -batch.advantages * batch.logprobs
"""


@pytest.mark.skipif(not shutil.which("uv"), reason="uv builds the wheel")
def test_from_the_wheel_jobs_outlive_their_shell_queue_and_are_downloaded(tiny, tmp_path):
    """Beside files that are named like its packages."""
    site, work = tmp_path / "site", tmp_path / "work"
    subprocess.run(["uv", "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
    install = ["uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable, "--target", site]
    subprocess.run([*install, *tmp_path.glob("*.whl")], check=True)
    work.mkdir()
    search_path = os.pathsep.join([str(site), os.environ["PYTHONPATH"]])
    variables = WITHOUT_GPU | {"PYTHONPATH": search_path, "TERCET_HOME": str(tmp_path / "home")}
    where = [sys.executable, "-P", "-c", "import trainer; print(trainer.__file__)"]
    assert subprocess.check_output(where, env=os.environ | variables, text=True).startswith(str(site))
    assert (site / "rl/ui/static/app.js").exists()

    def installed(*words, **options):
        return rl(*words, cwd=work, variables=variables, command=[site / "bin/rl"], **options)

    def status(job):
        return json.loads(installed("status", job, "--json").stdout)

    installed("setup")
    assert (work / "configs/quickstart.toml").read_text() == (ROOT / "configs/quickstart.toml").read_text()
    for name in ("trainer", "inference", "orchestrator", "rl"):
        (work / f"{name}.py").write_text("raise SystemExit('a file of the user was imported')")
    (work / "mine.py").write_text(LOSS)
    submit = ["submit", "@", "configs/sums.toml", "--model", tiny(), "--loss.name", "mine.py:plain", "--json"]
    submit += ["--batch-size", 8, "--eval.num-examples", 0]
    shell = ["bash", "-c", '"$@"; kill -HUP 0', "-", site / "bin/rl", *map(str, submit), "--max-steps", "1000000"]
    done = subprocess.run(shell, cwd=work, env=os.environ | variables, stdout=subprocess.PIPE, start_new_session=True)
    first = json.loads(done.stdout)["id"]
    second, third = (json.loads(installed(*submit, "--max-steps", 2).stdout)["id"] for _ in range(2))

    while (found := status(first))["step"] < 2:
        assert found["state"] in ("queued", "running"), found
    assert found["seconds_left"] > 0 and 0 <= found["reward"] <= 1
    assert any(line.startswith("trainer: ") for line in found["waiting_for"])
    assert (status(second)["state"], status(second)["waiting_for"]) == ("queued", [f"job {first} to end"])
    assert json.loads(installed("stop", third, "--json").stdout)["state"] == "stopped"

    os.kill(json.loads(Path(found["path"], "state.json").read_bytes())["pid"], signal.SIGKILL)
    assert "step 2/2" in installed("logs", second, "-f").stdout
    assert f"rl submit --resume {first}" in status(first)["error"]
    assert [each["state"] for each in json.loads(installed("list", "--json").stdout)] == [
        "failed",
        "completed",
        "stopped",
    ]
    assert "Did you mean" in installed("status", second[:-1], status=2).stderr

    # From another folder, and then killed before it has got further.
    elsewhere = {"cwd": tmp_path, "variables": variables, "command": [site / "bin/rl"]}
    rl("submit", "--resume", second, "--max-steps", 3, **elsewhere)
    assert "step 3/3" in installed("logs", second, "-f").stdout
    rl("submit", "--resume", second, "--max-steps", 9, **elsewhere)
    while not (pid := json.loads(Path(status(second)["path"], "state.json").read_bytes())["pid"]):
        pass
    os.kill(pid, signal.SIGKILL)
    installed("logs", second, "-f")
    assert (status(second)["state"], status(second)["max_steps"]) == ("failed", 9)
    assert "Did you mean" in installed(*submit, "--env.0.id", "sumz", status=2).stderr

    installed("download", second, "--output", "adapter")
    assert any(
        each.any() for name, each in reference.load(tiny(), work / "adapter").named_parameters() if "lora_B" in name
    )
