"""However a run ends, the user learns why, and no process is left."""

import os
import re
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from support.runs import COMMAND, WITHOUT_GPU, rl, rows, write_config


@contextmanager
def training(folder, model):
    """Yields the launcher of an endless run that has done a step, and its descendants. Then checks that all end."""
    arguments = write_config(folder, model, max_steps=10**6)
    launcher = subprocess.Popen(
        [*COMMAND, *arguments], env=os.environ | WITHOUT_GPU, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    try:
        assert any(re.search(r"step +1/", line) for line in launcher.stdout), launcher.stderr.read()
        family = psutil.Process(launcher.pid).children(recursive=True)
        yield launcher, family
        deadline = time.monotonic() + 60
        while (left := [process for process in family if is_alive(process)]) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not left
    finally:
        launcher.kill()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("service", ["inference", "trainer", "orchestrator"])
def test_a_killed_service_is_named(service, tiny, tmp_path):
    with training(tmp_path, tiny()) as (launcher, family):
        next(process for process in family if process.cmdline()[4:5] == [service]).kill()
        error = launcher.communicate(timeout=60)[1]
        assert launcher.returncode == 1
        assert f"error: the {service}" in error
        assert "SIGKILL" in error


def test_ctrl_c_names_the_newest_adapter_and_the_folder_is_not_reused(tiny, tmp_path):
    with training(tmp_path, tiny()) as (launcher, _):
        assert str(tmp_path / "run") in rl("@", tmp_path / "config.toml", status=2).stderr
        launcher.send_signal(signal.SIGINT)
        error = launcher.communicate(timeout=60)[1]
    assert "interrupted" in error
    assert os.path.exists(error.split(" is in ")[1].strip() + "/adapter_model.safetensors")


def test_a_killed_launcher_leaves_no_process(tiny, tmp_path):
    with training(tmp_path, tiny()) as (launcher, family):
        assert len(family) >= 5
        launcher.kill()


def test_a_dead_environment_shows_its_last_words(tiny, tmp_path):
    error = rl(*write_config(tmp_path, tiny(), {"exit_at": 20}), status=1).stderr
    assert 'env "task"' in error
    assert "the environment's last words" in error


def test_a_failed_reward_is_counted_and_shown_but_not_trained_on(tiny, tmp_path):
    done = rl(*write_config(tmp_path, tiny(), {"fail_every": 8}, max_steps=2))
    assert "the reward function \"letters\" raised KeyError: 'no such grade'" in done.stdout + done.stderr
    metrics = rows(tmp_path / "run/metrics.jsonl")
    assert [(row["rollouts/errors"], row["rollouts/scored"]) for row in metrics] == [(2, 14), (2, 14)]
    assert len(rows(tmp_path / "run/rollouts/step_1.jsonl")) == 14


def test_a_stalled_run_says_what_it_waits_for(tiny, tmp_path):
    error = rl(*write_config(tmp_path, tiny(), {"seconds": 10**4}, stall_timeout=25), status=1).stderr
    assert "nothing has progressed for 25 s" in error
    assert "waiting for" in error
