"""How `rl.evaluate` reports what went wrong in its child process. `tests/runs/test_python.py` has whole runs."""

import pytest

import rl
from rl.eval import child_process

GSM8K = [{"id": "gsm8k"}]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_bad_input_is_raised_as_that_with_its_message_alone():
    with pytest.raises(rl.InputError, match=r"^-n must be 1 or more, or -1 for all, and -r from 1 to 4096\.$"):
        rl.evaluate(model="m", env=GSM8K, num_examples=0)


def test_a_keyword_wins_over_a_variable(monkeypatch):
    monkeypatch.setenv("RL_MODEL", "./from-the-variable")
    with pytest.raises(rl.InputError, match="from-the-keyword"):
        rl.evaluate(model="./from-the-keyword", env=GSM8K, device="cpu")


def test_a_child_that_crashes_is_a_run_error_with_its_last_output(monkeypatch):
    monkeypatch.setattr(child_process, "REQUEST_FILE", "under-another-name.json")  # the child then finds none
    with pytest.raises(rl.RunError, match=r"(?s)status 1:.*FileNotFoundError"):
        rl.evaluate(model="m", env=GSM8K)


def reinforce(batch):
    return -batch.advantages * batch.logprobs


def test_a_loss_that_is_given_as_a_function_counts_as_named(monkeypatch):
    monkeypatch.setattr("rl.api.submit", lambda config, write_bundle: config)
    config = rl.train(model="m", env=GSM8K, loss=reinforce)
    assert (config.advantage.name, config.extra_rollouts) == (None, 0)  # so it gets the advantage that it declares
    assert rl.train(model="m", env=GSM8K, loss=reinforce, teacher={"model": "t"}).serves_teacher
