"""Runs that f9824a5 stored, in run folder format 1. FOLDER stands in their files for where they lay."""

import hashlib
import json
import shutil
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from rl_checks import reference
from support.page import served
from support.runs import rl, rows

STORED = Path(__file__).parents[1] / "stored/format-1"


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for path in [*tmp_path.rglob("*.json"), *tmp_path.rglob("*.toml")]:
        path.write_text(path.read_text().replace("FOLDER", str(tmp_path)))
    for path in tmp_path.rglob("checkpoint.json"):
        manifest = json.loads(path.read_text())
        for name in ("adapter_config.json", "config.toml"):
            manifest["sha256"][name] = hashlib.sha256(path.with_name(name).read_bytes()).hexdigest()
        path.write_text(json.dumps(manifest))
    return tmp_path


def questions(*paths):
    return {row["prompt"][-1]["content"] for path in paths for row in rows(path)}


def test_it_resumes_and_evaluates_with_no_row_on_another_side(folder):
    run = folder / "rl-run"
    held_out = questions(run / "evals/dataset-eval-step_2.jsonl")
    rl("--resume", "rl-run", "--max-steps", 18, "--eval.interval", 18, "--max-flat-steps", 0, cwd=folder)
    assert questions(run / "evals/dataset-eval-step_18.jsonl") == held_out
    trained = questions(*run.glob("rollouts/*"))
    assert (len(held_out), len(trained), trained & held_out) == (8, 32, set())
    assert (run / "checkpoints/step_2").exists(), "the best of its earlier evals is kept"

    rl("export", "rl-run", "--output", "exported", cwd=folder)
    done = rl("eval", "@", run / "config.toml", "-m", "model", "-m", "exported", "-r", 1, "--json", cwd=folder)
    assert [questions(report["file"]) for report in json.loads(done.stdout)] == [held_out] * 2


def test_sft_resumes_with_its_validation_rows(folder):
    rl("--resume", "sft-run", "--max-steps", 3, "--learning-rate", 0, cwd=folder)
    *_, before, after = rows(folder / "sft-run/metrics.jsonl")
    assert after["val/loss"] == pytest.approx(before["val/loss"], rel=1e-5)


def test_a_job_with_a_bundled_search_env_and_loss_resumes(folder):
    rl("--resume", "bundled-run", "--max-steps", 2, cwd=folder)
    metrics = rows(folder / "bundled-run/metrics.jsonl")
    assert [(row["step"], row["loss/mine"], row["grad_norm"] > 0) for row in metrics] == [(1, 7, True), (2, 7, True)]
    rollout = rows(folder / "bundled-run/rollouts/step_2.jsonl")[0]
    assert (rollout["error"], [tool["function"]["name"] for tool in rollout["tools"]]) == ("", ["search", "read"])


def test_it_exports_and_opens_in_the_page(folder):
    rl("export", "rl-run", "--output", "best", "--step", "best", cwd=folder)
    assert reference.load(folder / "model", folder / "best").peft_config["default"].r == 1
    assert "step 2 | 0.125 |" in (folder / "best/README.md").read_text()
    shutil.copytree(folder / "rl-run", folder / "outputs/old")
    with served(folder) as link:
        root, _, token = link.partition("?token=")

        def get(route):
            request = Request(f"{root}api/{route}", headers={"Authorization": f"Bearer {token}"})
            return json.load(build_opener(ProxyHandler({})).open(request))

        assert get("run?id=old")["status"]["state"] == "completed"
        assert get("curves?id=old")["eval/dataset"][-1] == [2, 0.125]
        assert len(get("group?id=old&step=1&number=0")) == 2


def test_an_adapter_is_never_put_on_another_base_of_the_same_shape(folder):
    rl("export", "rl-run", "--output", "exported", cwd=folder)
    weights = shutil.copytree(folder / "model", folder / "other") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    for adapter in ("rl-run", "exported"):
        flags = ["--model", "other", "--start-from", adapter]
        assert "is not the one" in rl("@", "rl-run/config.toml", *flags, cwd=folder, status=2).stderr
    shutil.copyfile(weights, folder / "model/model.safetensors")
    assert "is not the one" in rl("eval", "@", "rl-run/config.toml", "-m", "exported", cwd=folder, status=2).stderr


def test_what_would_be_lost_by_a_resume_is_refused(folder):
    assert "writes and clears" in rl("export", "rl-run", "--output", "rl-run/weights", cwd=folder, status=2).stderr
    (folder / "rl-run/checkpoints/step_2").rename(folder / "rl-run/checkpoints/step_1")
    assert "no checkpoint of its last step" in rl("--resume", "rl-run", "--max-steps", 5, cwd=folder, status=2).stderr


def test_sft_takes_an_evals_rollouts_only_if_they_are_of_training_examples(folder):
    sft = ["sft", "@", "sft-run/config.toml", "--sft.min-reward", 0, "--dry-run", "--sft.data"]
    for split in ("eval", "train"):
        flags = [
            "--split",
            split,
            "--output-dir",
            split,
            "--sampling.stop",
            '["a", "e", "1"]',
            "--sampling.max-tokens",
            20,
        ]
        rl("eval", "@", "rl-run/config.toml", "-m", "model", *flags, cwd=folder)
    assert "already holds a run" in rl("eval", "@", "rl-run/config.toml", *flags, cwd=folder, status=2).stderr
    assert "--split train" in rl(*sft, "eval", cwd=folder, status=2).stderr
    assert "data ready" in rl(*sft, "train", cwd=folder).stdout
    assert not questions(*folder.glob("train/evals/*")) & questions(*folder.glob("eval/evals/*"))
