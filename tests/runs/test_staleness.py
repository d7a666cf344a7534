"""An asynchronous run in which the first group takes 50 times as long as the rest."""

from collections import Counter

import pytest

from support.runs import rl, rows, write_config

STEPS, GROUPS = 8, 4


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stale")
    rl(*write_config(folder, tiny(), {"seconds": 0.2, "slow_rollouts": 4}, max_staleness=2, max_steps=STEPS))
    steps = {step: rows(folder / f"run/rollouts/step_{step}.jsonl") for step in range(1, STEPS + 1)}
    return rows(folder / "run/metrics.jsonl"), steps, folder / "run"


def test_no_sample_exceeds_the_bound(run):
    metrics, steps, _ = run
    lags = {step: max(step - 1 - each["turns"][0]["version"] for each in rollouts) for step, rollouts in steps.items()}
    assert max(lags.values()) == 2
    assert [row["staleness/max"] for row in metrics] == list(lags.values())


def test_the_slow_group_is_overtaken_until_its_last_step(run):
    _, steps, _ = run
    slow = [step for step, rollouts in steps.items() for each in rollouts if each["finished"] - each["started"] >= 10]
    assert slow == [3] * 4


def test_every_rollout_that_was_scored_is_trained_on(run):
    _, steps, folder = run
    trained = Counter(rollout["example_id"] for rollouts in steps.values() for rollout in rollouts)
    assert list(trained.values()) == [4] * STEPS * GROUPS
    assert (folder / "logs/env-0.log").read_text().count("graded") == trained.total()


def test_groups_run_while_the_trainer_works(run):
    metrics, steps, _ = run
    groups = [(each["started"], each["finished"]) for rollouts in steps.values() for each in rollouts]
    training = [(row["time/elapsed"] - row["time/train"], row["time/elapsed"]) for row in metrics]
    assert any(started < begin and end < finished for started, finished in groups for begin, end in training)
