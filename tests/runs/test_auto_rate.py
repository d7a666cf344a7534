"""Whole runs whose learning rate sets itself."""

import json
from pathlib import Path

import pytest

from support.runs import rl, rows, write_config

STEPS = 16


def config(folder, model, **settings):
    return write_config(folder, model, **{"learning_rate": "auto", "max_steps": STEPS, "batch_size": 32} | settings)


def rates_of(run):
    return [row["learning_rate"] for row in rows(Path(run, "metrics.jsonl"))]


def test_the_rates_are_the_same_on_two_ranks_and_after_a_resume(tiny, tmp_path):
    (calm := tmp_path / "calm").mkdir()
    rl(*config(calm, tiny()))
    rl(*config(tmp_path, tiny(), max_steps=3, trainer={"ranks": 2}))
    rl("--resume", tmp_path / "run", "--max-steps", STEPS)

    expected = rates_of(calm / "run")
    assert len(set(expected)) > 3
    assert rates_of(tmp_path / "run") == pytest.approx(expected, rel=1e-3)


def test_a_comparison_gives_its_arms_one_schedule(tiny, tmp_path):
    arguments = config(tmp_path, tiny(), max_steps=4, eval={"num_examples": 8})
    command = ["compare", *arguments, "--vary", "lora.alpha=32,512", "--seeds", 1, "--json"]
    first, second = json.loads(rl(*command).stdout)["envs"]["task"]
    assert rates_of(first["runs"][0]) == rates_of(second["runs"][0])
    assert rl(*command).stderr.count("already done") == 2

    again = json.loads(rl("compare", tmp_path / "run", "--json").stdout)["envs"]["task"]
    assert [arm["arm"] for arm in again] == ["lora.alpha=32.0", "lora.alpha=512.0"]
