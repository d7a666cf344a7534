import json
import shutil

import pytest

from rl.cli import main
from rl_core.errors import InputError
from support.curves import write_rows, write_run
from support.runs import ROOT, rows

STEADY = [0.2, 0.3, 0.5, 0.7, 0.8]
FAST = [0.2, 0.7, 0.8, 0.8, 0.8]


@pytest.fixture
def compare(capsys):
    def run(*words):
        main.run(["compare", *map(str, words)])
        return capsys.readouterr().out

    return run


@pytest.fixture
def pair(tmp_path):
    return [write_run(tmp_path / "a", STEADY, loss="a"), write_run(tmp_path / "b", FAST, loss="b")]


@pytest.mark.parametrize(
    ("rewards", "tokens_a_step", "sentence"),
    [
        (FAST, 500, "is better along the curve and ends within noise."),
        (STEADY, 500, "is within noise along the curve and ends within noise."),
        ([0.2, 0.2, 0.2, 0.3, 0.4], 500, "is worse along the curve and ends lower."),
        ([0.6, 0.7, 0.8, 0.9, 1.0], 500, "starts higher, is better along the curve and ends higher."),
        (
            [0.2, 0.9, 0.9, 0.8, 0.3],
            500,
            "is better along the curve and ends lower. "
            "loss=b peaks and then falls in 1 of 1 seeds: seed 0 goes from 0.900 at step 2 to 0.300.",
        ),
        (
            [0.2, 0.35, 0.6, 0.8, 0.95],  # ahead at every step
            1000,
            "is worse along the curve and ends higher, after 2.00 times the first's tokens.",
        ),
        (STEADY, 5000, "ends within noise, after 10.00 times the first's tokens. No overlap"),
    ],
)
def test_an_arm_is_described_by_its_curve_and_by_its_end(rewards, tokens_a_step, sentence, compare, tmp_path):
    first = write_run(tmp_path / "a", STEADY, loss="a")
    second = write_run(tmp_path / "b", rewards, tokens_a_step=tokens_a_step, loss="b")
    assert f"loss=b {sentence}" in " ".join(compare(first, second).split())


def test_the_report_states_its_target_and_each_arms_tokens(compare, pair):
    text = " ".join(compare(*pair).split())
    assert "a reward of 0.680, which is 80% of the gain of loss=a" in text
    assert "loss=a 2.9k 1 of 1 2.9k 2k to 4k loss=b 960 0.33x 1 of 1 960 0 to 2k" in text
    assert "loss=b not reached 0 of 1 >4k 4k or more" in " ".join(compare(*pair, "--reach", 0.9).split())


def test_json_has_the_curves_and_the_crossings(compare, pair):
    first, second = json.loads(compare(*pair, "--reach", 0.6, "--json"))["envs"]["task"]
    assert (first["difference"], first["whole_curve"], first["steps"]) == (None, None, {"0": 8})
    assert second["curves"]["0"][1] == {"step": 2, "tokens": 1000, "reward": 0.7}
    assert second["whole_curve"]["difference"]["mean"] == pytest.approx(0.775 - 0.575)
    assert (first["reach"]["tokens"], second["reach"]["tokens"]) == (2500, 800)


def test_json_keeps_its_keys_for_the_last_eval(compare, tmp_path):
    runs = [write_run(tmp_path / "a", [0.2, 0.5], loss="a"), write_run(tmp_path / "b", [0.2, 0.7], loss="b")]
    _, arm = json.loads(compare(*runs, "--json"))["envs"]["task"]
    assert (arm["arm"], arm["runs"], arm["steps"]) == ("loss=b", [str(runs[1])], {"0": 2})
    assert (arm["reward"], arm["seeds"]) == (0.7, {"0": 0.7})
    # 40 gains in 200 pairs, and the two added pairs: the variance is (42 - 40 x 40 / 202) / 201 = 0.16955.
    # With Student's 1.972, the margin is 1.972 x sqrt(0.16955 / 202) = 0.0571.
    interval = pytest.approx([0.1429, 0.2571], abs=1e-4)
    assert arm["difference"] == {"mean": pytest.approx(0.2), "interval": interval, "seeds": 1, "verdict": "better"}


def test_runs_with_evals_only_at_their_ends_are_said_to_have_no_curve(compare, pair, tmp_path):
    assert "Lower --eval.interval" not in compare(*pair)
    text = compare(pair[0], write_run(tmp_path / "c", [0.2, 0.8], tokens_a_step=2000, loss="c"))
    assert "no eval between their start and their end" in text


def test_each_step_counts_its_own_tokens(compare, pair):
    write_rows(pair[1] / "metrics.jsonl", [{"step": step, "tokens/sampled": 100 * step} for step in range(1, 9)])
    _, arm = json.loads(compare(*pair, "--reach", 0.75, "--json"))["envs"]["task"]
    assert [point["tokens"] for point in arm["curves"]["0"]] == [0, 300, 1000, 2100, 3600]
    assert arm["reach"]["tokens"] == 650  # halfway from 0.7 at 300 tokens to 0.8 at 1,000


def test_the_plot_is_drawn_for_paired_and_unpaired_arms(compare, pair, tmp_path):
    compare(*pair, write_run(tmp_path / "c", FAST, seed=1, loss="$c"), "--plot", tmp_path / "all.svg")
    drawing = (tmp_path / "all.svg").read_text()
    assert all(label in drawing for label in ["sampled tokens", "the reward to reach", "loss=$c"])


def test_long_names_and_many_seeds_fit_120_columns(compare, tmp_path):
    runs = []
    for number, name in enumerate(["x" * 150, "\x1b[2J"]):
        for seed in range(7):
            rewards = [0.2, 0.8 if seed else 0.2]
            runs.append(write_run(tmp_path / f"{number}-{seed}", rewards, seed, 123_456, loss=name))
    text = compare(*runs)
    assert max(map(len, text.splitlines())) <= 120
    assert "\x1b" not in text
    assert "0.200 to 0.800" in text
    assert "169k to >247k" in text  # 80% of a mean gain of 6/7 is 0.686 of the way to the second eval


def test_a_flawed_or_deleted_eval_is_left_out_of_the_curve_and_counted(compare, pair):
    (pair[1] / "eval-2.jsonl").unlink()
    records = rows(pair[1] / "evals.jsonl")
    records[2]["missing"] = 1
    write_rows(pair[1] / "evals.jsonl", records)
    _, second = json.loads(compare(*pair, "--json"))["envs"]["task"]
    assert [point["step"] for point in second["curves"]["0"]] == [0, 6, 8]
    assert "of another test: 2." in compare(*pair)


@pytest.mark.parametrize(
    ("file", "message"), [("metrics.jsonl", "lacks tokens/sampled for step 1"), ("eval-8.jsonl", "lacks some of")]
)
def test_a_run_without_its_tokens_or_its_last_eval_is_refused(file, message, compare, pair):
    (pair[1] / file).unlink()
    with pytest.raises(InputError, match=message):
        compare(*pair)


def test_arms_without_a_common_seed_still_have_their_tokens(compare, pair, tmp_path):
    text = compare(pair[0], write_run(tmp_path / "c", FAST, seed=1, loss="c"))
    assert "Not paired" in text
    assert "0.33x" in text


def test_stored_runs_that_learned_nothing_have_no_reward_to_reach(compare, tmp_path):
    stored = ROOT / "tests/stored/format-1/rl-run"
    copy = shutil.copytree(stored, tmp_path / "copy")
    (copy / "config.toml").write_text((stored / "config.toml").read_text().replace("0.01", "0.02"))
    assert "there is no reward to reach" in compare(stored, copy)
