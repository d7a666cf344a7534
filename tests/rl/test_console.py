"""The lines that the console prints for scripted steps and events."""

import re

import pytest

from rl.console import RunConsole
from rl_core.events import Event


def row(step, seconds=1.0, reward=0.5):
    figures = {"length/mean": 4, "rollouts/truncated": 0, "groups/flat": 0.5, "rollouts/errors": 0, "speed/mfu": 0.2}
    return {"step": step, "time/step": seconds, "reward/mean": reward, "tokens/sampled": 100, **figures}


def shown_steps(text):
    return [int(step) for step in re.findall(r"\] step +(\d+)/", text)]


@pytest.mark.parametrize(
    ("max_steps", "seconds", "expected"),
    [
        (100, 0.5, range(1, 101)),
        (403, 0.5, [1, *range(10, 401, 10), 403]),
        (400, 60, range(1, 401)),
    ],
    ids=["short run", "many quick steps", "slow steps"],
)
def test_only_many_quick_steps_share_lines(max_steps, seconds, expected, capsys):
    console = RunConsole(max_steps)
    for step in range(1, max_steps + 1):
        console.show_step(row(step, seconds))
    assert shown_steps(capsys.readouterr().out) == list(expected)


def test_a_shared_line_has_the_means_and_comes_before_a_message_about_its_steps(capsys):
    console = RunConsole(400)
    for step, reward in enumerate([0.9, 0.0, 0.25, 0.5], 1):
        console.show_step(row(step, reward=reward))
    console.show_event(Event(0, "orchestrator", "warning", "trouble", step=4))
    _, explanation, line, warning = capsys.readouterr().out.splitlines()
    assert "means" in explanation
    assert "step   4/400  reward 0.250" in line
    assert warning.endswith("warning: trouble")


def test_the_first_step_after_each_start_is_kept_out_of_the_time_remaining(capsys):
    console = RunConsole(32)
    console.show_step(row(1, seconds=50))
    console.show_step(row(2, seconds=2))
    console.recall([row(1), row(2)])
    console.show_step(row(3, seconds=50))
    console.show_step(row(4, seconds=1))
    endings = [line.rpartition("  ")[2] for line in capsys.readouterr().out.splitlines()]
    assert endings == ["MFU 20%", "01:00 left", "MFU 20%", "00:28 left"]
