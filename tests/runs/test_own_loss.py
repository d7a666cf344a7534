"""One run on two ranks with a user's loss and advantage. The loss is edited twice while it trains."""

import json

import pytest

from support.runs import rl, rows, write_config

LOSS = """from pathlib import Path
steps = set()

def mine(batch, scale: float = 1.0):
    steps.add(batch.step)
    if batch.step in (1, 2) and batch.ref_logprobs is not None:  # as if saved during these steps. The check gives none
        Path(__file__).write_text(Path(__file__).with_name(f"edit_{batch.step}.txt").read_text())
    return SIGN * scale * batch.advantages * batch.logprobs, {"edition": EDITION, "steps": len(steps)}
"""
ADVANTAGE = "def shifted(groups, by):\n    return [[reward + by for reward in group.rewards] for group in groups]\n"


def edition(number, sign):
    return LOSS.replace("SIGN", sign).replace("EDITION", str(number))


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    files = {
        "a.py": edition(0, "-1"),
        "edit_1.txt": edition(1, "+1"),
        "edit_2.txt": edition(2, "-2"),
        "b.py": ADVANTAGE,
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    settings = {
        "loss": {"name": "a.py:mine", "args": {"scale": 0.5}, "live": True, "average": "example", "kl_weight": 0.1},
        "advantage": {"name": "b:shifted", "args": {"by": 0.25}},
        "optimizer": {"updates_per_step": 2},
        "trainer": {"ranks": 2},
    }
    return folder / "run", rl(*write_config(folder, tiny(), {"flat_rollouts": 16}, **settings), cwd=folder)


def test_a_sound_edit_trains_the_next_step_and_a_wrong_one_is_refused(run):
    folder, done = run
    assert [row["loss/edition"] for row in rows(folder / "metrics.jsonl")] == [0, 0, 2, 2]
    assert [row["loss/steps"] for row in rows(folder / "metrics.jsonl")] == [1, 2, 1, 2]  # none from the check
    assert "step 2: the edited loss is refused" in done.stdout
    saved = {path.name: path.read_text() for path in (folder / "sources").iterdir()}
    assert saved == {
        "loss-step_1.py": edition(0, "-1"),
        "loss-step_3.py": edition(2, "-2"),
        "advantage-step_1.py": ADVANTAGE,
    }


def test_flat_groups_get_the_users_advantage_and_are_trained(run):
    first = rows(run[0] / "metrics.jsonl")[0]
    assert (first["groups/flat"], first["loss/kl"] > 0, first["grad_norm"] > 0) == (1, True, True)
    assert all(each["advantage"] == each["reward"] + 0.25 for each in rows(run[0] / "rollouts/step_2.jsonl"))
    assert "no step had a gradient" not in run[1].stdout


def test_a_replay_reproduces_the_logged_loss_and_shows_tokens_in_their_text(run):
    folder = run[0]
    report = json.loads(
        rl("loss", "replay", folder, "--step", 3, "--loss", "trained", "--loss", "dapo", "--json").stdout
    )
    assert report["losses"][0]["loss"] == pytest.approx(rows(folder / "metrics.jsonl")[2]["loss"], rel=1e-5)
    assert report["losses"][0]["warnings"] == []
    assert -1 < report["cosine"] < 1
    for token in report["tokens"]:
        sampled = rows(folder / "rollouts/step_3.jsonl")[token["rollout"]]["turns"][0]["sampled_ids"]
        assert sampled[token["position"]] == token["ids"][-1]
    assert report["tokens"][0]["text"]
    assert "steps 1 to 4" in rl("loss", "replay", folder, "--step", 9, status=2).stderr


def test_a_run_starts_from_anothers_adapter_and_a_loss_brings_its_advantage(run, tiny, tmp_path):
    settings = {"start_from": str(run[0]), "learning_rate": 0.0, "max_steps": 1, "loss": {"name": "dr_grpo"}}
    config = write_config(tmp_path, tiny(), {"flat_rollouts": 4}, **settings)
    assert "lora.r = 8" in rl(*config, "--lora.r", 4, status=2).stderr
    rl(*config)
    old, new = ((each / "final/adapter_model.safetensors").read_bytes() for each in (run[0], tmp_path / "run"))
    assert old == new
    group = [each for each in rows(tmp_path / "run/rollouts/step_1.jsonl") if each["group"] == 3]
    mean = sum(each["reward"] for each in group) / 4
    assert [each["advantage"] for each in group] == pytest.approx([each["reward"] - mean for each in group])

    report = json.loads(rl("loss", "replay", tmp_path / "run", "--loss", "dr_grpo", "--loss", "dppo", "--json").stdout)
    assert report["losses"][0]["loss"] == pytest.approx(rows(tmp_path / "run/metrics.jsonl")[0]["loss"], abs=1e-7)
    unrecorded, other_advantage = report["losses"][1]["warnings"]
    flat = round(16 * rows(tmp_path / "run/metrics.jsonl")[0]["groups/flat"])
    assert f"not recorded for {flat} rollouts" in unrecorded
    assert 'but "mean" ones were recorded' in other_advantage
