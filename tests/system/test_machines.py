"""Each service alone, in a network namespace of its own."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from support.live import Live
from support.network import Network
from support.runs import COMMAND, assert_engines_agree, rl, rows, write_config

pytestmark = pytest.mark.usefixtures("fresh_processes")  # a fork would stay in the server's namespace
ROLES = {
    "inference": ["inference"],
    "second": ["trainer", "--machine", 1],
    "orchestrator": ["orchestrator", "--resume-if-any"],
    "first": ["trainer", "--machine", 0],
}
KNOCK = (
    "import ssl, sys, urllib.request as web; anyone = web.HTTPSHandler(context=ssl._create_unverified_context()); "
    "web.build_opener(web.ProxyHandler({}), anyone).open(sys.argv[1], b'')"
)
SLOW_DOWNLOAD = (
    "import time, rl.__main__, rl.launch.launcher as launcher\n"
    "launcher.fetch_model = lambda *_, **__: time.sleep(600)\n"
    "rl.__main__.main()"
)


def machines(stack, network, folder, config):
    lives = {}
    for name, role in ROLES.items():
        arguments, command = [*role, *config, "--address", "eth0"], [*network.add(name), *COMMAND]
        lives[name] = stack.enter_context(Live(folder, arguments, folder / f"{name}.txt", command=command))
    return lives


def assert_sound(run):
    metrics = rows(run / "metrics.jsonl")
    assert [row["step"] for row in metrics] == list(range(1, len(metrics) + 1))
    assert_engines_agree(metrics)
    assert (run / "final").exists()


def test_a_run_survives_a_partition_and_refuses_a_stranger(tiny, tmp_path):
    config = write_config(tmp_path, tiny(), max_steps=40, learning_rate=1e-3, trainer={"machines": 2})
    with Network() as network, ExitStack() as stack:
        lives = {name: live.start() for name, live in machines(stack, network, tmp_path, config).items()}
        (leader := lives["orchestrator"]).advance(2)
        for name in ROLES:
            network.connect(name, False)
        time.sleep(2)
        reached = leader.step
        time.sleep(18)
        assert leader.step == reached < 40

        network.connect("inference", True)
        stranger = network.add("stranger")
        (url,) = json.loads(leader.until(lambda: next(leader.run.glob("cluster/inference-*.json")).read_bytes()))[
            "servers"
        ]
        knock = subprocess.run([*stranger, sys.executable, "-c", KNOCK, f"{url}/pause"], capture_output=True, text=True)
        assert url.startswith("https://")
        assert "401" in knock.stderr
        wrong = {"command": [*stranger, *COMMAND], "variables": {"TERCET_KEY": "a stranger's best guess"}}
        assert "not this run's key" in rl("inference", *config, "--address", "eth0", **wrong, status=2).stderr

        for name in ROLES:
            network.connect(name, True)
        assert [live.end() for live in lives.values()] == [0] * 4, leader.said
    assert "restart" not in leader.said
    assert_sound(leader.run)
    assert (leader.run / "cluster/key").stat().st_mode & 0o077 == 0


def test_a_machine_waits_for_as_long_as_the_orchestrator_downloads(tiny, tmp_path):
    config = [*write_config(tmp_path, tiny(), stall_timeout=3), "--address", "127.0.0.1"]
    downloading = Live(tmp_path, ["orchestrator", *config], command=[sys.executable, "-c", SLOW_DOWNLOAD])
    with downloading.start(), Live(tmp_path, ["trainer", *config], tmp_path / "trainer.txt") as trainer:
        downloading.until(lambda: "getting" in downloading.said)
        trainer.start().until(lambda: "waiting for" in trainer.said)
        time.sleep(5)
        assert trainer.launcher.poll() is None, trainer.said
        downloading.launcher.kill()
        assert trainer.end() == 2
    assert "no orchestrator came" in trainer.said


def test_each_machine_may_be_lost_and_replaced(tiny, tmp_path):
    settings = {"lora": {"enabled": False}, "learning_rate": 1e-5, "max_flat_steps": 0, "trainer": {"machines": 2}}
    config = write_config(tmp_path, tiny(), max_steps=10**6, checkpoints={"interval": 5}, **settings)
    with Network() as network, ExitStack() as stack:
        lives = {name: live.start() for name, live in machines(stack, network, tmp_path, config).items()}
        (leader := lives["orchestrator"]).advance(7)
        for name, way in [("inference", "kill"), ("second", "terminate"), ("first", "kill"), ("orchestrator", "kill")]:
            getattr(lives[name].launcher, way)()
            lives[name].end()
            lives[name].start()
            time.sleep(2)
            leader.advance(7)
        leader.launcher.terminate()
        assert [live.end() for live in lives.values()] == [130] * 4
        assert leader.saved[-1] == leader.step

        last = leader.step + 3
        for live in lives.values():
            live.start("--max-steps", last)
        assert [live.end() for live in lives.values()] == [0] * 4, leader.said
        assert lives["first"].start("--max-steps", last, "--stall-timeout", 4).end() == 0
    assert_sound(leader.run)


def test_real_vllm_serves_another_machine_with_the_runs_certificate(tiny, tmp_path, on_vllm):
    config = [*write_config(tmp_path, tiny(), max_steps=2, inference=on_vllm), "--address", "127.0.0.1"]
    with ExitStack() as stack:
        roles = ("orchestrator", "trainer", "inference")
        lives = [
            stack.enter_context(Live(tmp_path, [role, *config], tmp_path / f"{role}.txt")).start() for role in roles
        ]
        assert [live.end() for live in lives] == [0] * 3, lives[0].said
    assert "serving at https://" in lives[2].said
    assert_sound(lives[0].run)
