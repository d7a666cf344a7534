"""However a run ends, the user learns why, and no process is left."""

import os
import signal
import subprocess

import pytest

from support.live import Live
from support.runs import COMMAND, WITHOUT_GPU, assert_vllm_sampled, env, rl, rows, write_config


def test_a_failed_reward_is_counted_and_shown_and_never_favoured(tiny, tmp_path):
    done = rl(*write_config(tmp_path, tiny(), {"fail_every": 8}, max_steps=2))
    assert "the reward function \"letters\" raised KeyError: 'no such grade'" in done.stdout + done.stderr
    metrics = rows(tmp_path / "run/metrics.jsonl")
    assert [(row["rollouts/errors"], row["rollouts/scored"]) for row in metrics] == [(2, 16), (2, 16)]
    rollouts = rows(tmp_path / "run/rollouts/step_1.jsonl")
    for failed in (each for each in rollouts if each["error"]):
        lowest = min(each["advantage"] for each in rollouts if each["group"] == failed["group"])
        assert (failed["reward"], failed["advantage"]) == (0, lowest)


def test_a_stalled_run_says_who_waits_for_whom_saves_and_dumps_the_stacks(tiny, tmp_path):
    envs = [env("unruly", orders=str(tmp_path))]
    config = write_config(tmp_path, tiny(), env=envs, max_steps=10**6, stall_timeout=20, max_restarts=0)
    with Live(tmp_path, config).start() as live:
        live.advance(2)
        (tmp_path / "await").touch()
        assert live.end() == 1
    notice, error = live.said.split("error: nothing has progressed for 20 s")
    for text in (notice.partition("warning: nothing has progressed")[2], error):
        assert 'of "unruly", waits for the environment' in text
        assert f"trainer: waiting for batch {live.step + 1} from the orchestrator" in text
        assert "inference: waiting for requests" in text
    assert f"Step {live.step} is saved" in error
    stacks = (live.run / "logs/stacks.log").read_text()
    assert all(name in stacks for name in ("in letters", "in train", "in receive_batch", "in wait_for_work"))


def test_a_crash_that_returns_ends_the_run_with_its_traceback(tiny, tmp_path):
    (tmp_path / "a.py").write_text(
        "def mine(batch):\n"
        "    if batch.step == 3:\n"
        "        open(__file__, 'w').write('half an edit')  # which a restart must not take up\n"
        "        return {}['no such key']\n"
        "    return -batch.advantages * batch.logprobs * (float('nan') if batch.step == 2 else 1)\n"
    )
    config = write_config(tmp_path, tiny(), loss={"name": "a.py:mine"}, checkpoints={"interval": 1})
    done = rl(*config, cwd=tmp_path, status=1)
    assert done.stdout.count("restarting the trainer") == 1
    assert all(text in done.stderr for text in ("Traceback", "in mine", "KeyError: 'no such key'", "rl --resume run"))
    assert [row["updates/non_finite"] for row in rows(tmp_path / "run/metrics.jsonl")] == [0, 1]
    first, second = (tmp_path / f"run/checkpoints/step_{step}/adapter_model.safetensors" for step in (1, 2))
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.tier(3)
def test_real_vllm_is_restarted_without_a_lost_step_and_outlives_a_rollback(tiny, tmp_path, on_vllm):
    settings = {"max_steps": 10**6, "checkpoints": {"interval": 6}, "inference": on_vllm}
    with Live(tmp_path, write_config(tmp_path, tiny(), learning_rate=1e-3, **settings), deadline=500).start(
        fresh="vllm"
    ) as live:
        live.advance(2)
        (trainer,), (server,) = live.processes("trainer"), live.processes("inference")
        listening = [each for process in live.processes() for each in process.net_connections() if not each.raddr]
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
        server.kill()
        live.until(lambda: live.step >= 8 and live.step % 6 == 3)
        assert live.processes("trainer") == [trainer]
        assert live.said.count("] step ") <= live.step

        (server,), reached = live.processes("inference"), live.step
        trainer.kill()
        live.until(lambda: live.step < reached)
        live.until(lambda: live.step > reached)
        assert live.processes("inference") == [server]
        live.launcher.send_signal(signal.SIGINT)
        assert live.end() == 130
    assert_vllm_sampled(live.run)
    metrics = rows(live.run / "metrics.jsonl")
    assert [row["step"] for row in metrics] == list(range(1, live.saved[-1] + 1))
    assert all(row["mismatch_kl"] < 1e-4 and row["grad_norm"] > 0 and not row["rollouts/errors"] for row in metrics)


def test_ctrl_c_saves_even_when_it_has_ended_the_reader_of_the_output(tiny, tmp_path):
    command = [*COMMAND, *write_config(tmp_path, tiny(), max_steps=10**6, checkpoints={"interval": 10**6})]
    with subprocess.Popen(
        command, env=os.environ | WITHOUT_GPU, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as run:
        next(line for line in run.stdout if b"] step " in line)
        run.stdout.close()
        run.send_signal(signal.SIGINT)
    assert (tmp_path / f"run/checkpoints/step_{len(rows(tmp_path / 'run/metrics.jsonl'))}").exists()
