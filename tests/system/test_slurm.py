"""A real Slurm of our own, with two nodes on this machine. It needs root, and Debian's slurm-wlm."""

import json
import os
import shutil
import socket
import subprocess
import time

import pytest
from playwright.sync_api import expect

from rl import Run
from support.live import Live
from support.page import opened
from support.runs import rl, rows, write_config

pytestmark = pytest.mark.usefixtures("fresh_processes")  # Slurm must see the real processes
SETTINGS = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=10
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
MpiDefault=none
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
PartitionName=main Nodes=one,two Default=YES
"""


def ask(*words):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True).stdout.strip()


def until(condition, log=None):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, log and log.read_text()
        time.sleep(0.2)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    if os.geteuid() or not shutil.which("slurmctld"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("it needs root, and: apt-get install slurm-wlm")
    folder, held = tmp_path_factory.mktemp("slurm"), [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
    ports = [(each.getsockname()[1], each.close())[0] for each in held]
    (folder / "slurm.conf").write_text(
        SETTINGS.format(host=socket.gethostname().split(".")[0], ports=ports, folder=folder)
    )
    subprocess.run(["mungekey", "--keyfile", folder / "munge.key"], check=True)
    munge = [
        f"--{name}={folder}/munge.{name.partition('-')[0]}" for name in ("key-file", "socket", "pid-file", "seed-file")
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        daemons = [subprocess.Popen(["munged", "--foreground", "--force", *munge])]
        try:
            until((folder / "munge.socket").exists)
            daemons += [subprocess.Popen(each.split()) for each in ("slurmctld -D", "slurmd -DN one", "slurmd -DN two")]
            until(lambda: ask("sinfo", "-ho", "%D %t") == "2 idle")
            yield
            ask("scancel", "--me")
            until(lambda: not ask("squeue", "-h"))
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


@pytest.mark.parametrize("spread", [{}, {"trainer": {"machines": 1}}], ids=["one node", "two nodes"])
def test_a_job_saves_and_resumes_when_it_is_requeued_or_runs_out_of_time(spread, slurm, tiny, tmp_path):
    (folder := tmp_path / "it's 100% $odd").mkdir()
    settings = {"slurm": {"gpus": 0}, "checkpoints": {"interval": 1000}, "learning_rate": 1e-4} | spread
    config = write_config(folder, tiny(), {"seconds": 0.3}, max_steps=60, **settings)
    assert "submitted Slurm job" in rl(*config, cwd=folder).stdout
    job, live = json.loads((folder / "run/slurm/job.json").read_bytes())["id"], Live(folder, [])
    log = live.run / "logs/slurm.log"
    assert "rl stop" in rl(*config, status=2).stderr

    for interruption in (["scontrol", "requeue"], ["scancel", "--batch", "--signal", "USR1"]):
        goal = live.step + 5
        until(lambda goal=goal: live.step >= goal, log)
        ask(*interruption, job)
        until(lambda: ask("squeue", "-hj", job, "-o", "%T") == "PENDING", log)
        assert {each["path"]: each["state"] for each in json.loads(rl("list", "--json").stdout)}[
            str(live.run)
        ] == "queued"
        assert goal <= live.step == live.saved[-1] < 60, log.read_text()
        time.sleep(2)  # Slurm takes a credential from the second of the requeue for the revoked one
        ask("scontrol", "update", f"JobId={job}", "StartTime=now")
    until(lambda: not ask("squeue", "-hj", job), log)

    assert "JobState=COMPLETED" in ask("scontrol", "show", "job", job), log.read_text()
    assert log.read_text().count("] resuming ") == 2
    assert [row["step"] for row in rows(live.run / "metrics.jsonl")] == list(range(1, 61))
    assert Run(live.run).status()["state"] == "completed"


def test_the_page_stops_and_resumes_a_job(slurm, tiny, tmp_path):
    config = write_config(tmp_path, tiny(), {"seconds": 0.3}, max_steps=10**4, slurm={"gpus": 0}, learning_rate=1e-4)
    with opened(tmp_path) as page:
        run, live = Run(json.loads(rl("submit", *config, "--json").stdout)["id"]), Live(tmp_path, [])
        page.goto(f"{page.url.partition('#')[0]}#/run/{run.id}")
        for is_last in (False, True):
            goal = live.step + 2
            until(lambda goal=goal: live.step >= goal, live.run / "logs/slurm.log")
            page.get_by_role("button", name="Stop").click()
            expect(page.get_by_role("button", name="Resume")).to_be_visible(timeout=90_000)
            assert (run.status()["state"], live.saved[-1]) == ("stopped", live.step)
            if not is_last:
                page.get_by_role("button", name="Resume").click()
