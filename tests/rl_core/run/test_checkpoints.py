import json
import random

import pytest

from rl.supervision.rewind import rewind
from rl_core import files
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.run import checkpoints, history
from rl_core.run.folder import claim


@pytest.fixture
def run(tmp_path):
    config = Config(model="m", env=[{"id": "a"}, {"id": "b"}], eval={}, output_dir=str(tmp_path))
    with claim(config) as folder:
        for step in (2, 4, 10):
            made = files.partial(folder.checkpoint(step))
            made.mkdir()
            (made / "adapter_model.safetensors").write_bytes(random.Random(step).randbytes(500))
            checkpoints.commit(folder.checkpoint(step), step, checkpoints.BaseIdentity("m", "0"), config)
        files.partial(folder.checkpoint(12)).mkdir()
        yield folder


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "config.toml", "checkpoint.json"])
@pytest.mark.parametrize("harm", ["cut", "emptied", "changed", "deleted"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(run, name, harm):
    assert checkpoints.newest(run, pytest.fail).step == 10
    path, warnings = run.checkpoint(10) / name, []
    data = path.read_bytes()
    path.write_bytes({"cut": data[:-9], "changed": data[:-9] + b"?" + data[-8:]}.get(harm, b""))
    if harm == "deleted":
        path.unlink()
    assert checkpoints.newest(run, warnings.append).step == 4
    assert "step_10 is damaged" in warnings[0]


def test_a_later_format_is_refused_and_not_passed_over(run):
    (run.checkpoint(10) / "checkpoint.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="format 2"):
        checkpoints.newest(run, pytest.fail)


def write_evals(run, *rows):
    usual = {"env": "a", "split": "eval", "verdict": None, "rollouts": 10, "errors": 0, "missing": 0}
    run.evals.write_text(
        "".join(json.dumps({k: v for k, v in (usual | row).items() if v != "absent"}) + "\n" for row in rows)
    )


@pytest.mark.parametrize(
    "flaw", [{"missing": 1}, {"verdict": "broken"}, {"errors": 0.4, "missing": "absent"}, {"fingerprint": "other"}]
)
def test_an_eval_that_is_incomplete_broken_or_another_test_is_never_the_best(flaw, run):
    write_evals(run, {"step": 2, "reward": 1} | flaw, {"step": 4, "reward": 0.8}, {"step": 10, "reward": 0.7})
    assert history.best_step(run, Config(model="m", env=[{"id": "a"}])) == 4


def test_the_best_has_the_highest_mean_over_all_evals(run):
    scores = [(0, "a", 1), (0, "b", 1), (2, "a", 0.9), (2, "b", 0.1), (4, "a", 0.6), (4, "b", 0.6), (10, "a", 1)]
    write_evals(run, *({"step": step, "env": env, "reward": reward} for step, env, reward in scores))
    assert history.best_step(run, run.read_config()) == 4
    assert history.best_step(run, Config(model="m", env=[{"id": "renamed"}])) is not None
    checkpoints.prune(run.checkpoints, 1, [4])
    assert list(files.by_step(run.checkpoints)) == [4, 10]


def test_rewinding_drops_later_steps_and_torn_lines_but_keeps_finished_weights(run):
    run.metrics.write_text("".join(f'{{"step":{step}}}\n' for step in range(1, 11)) + '{"step":1')
    names = ["rollouts/step_4.jsonl", "sources/loss-step_5.py", "adapters/step_4/a", "rollouts/notes.txt"]
    for name in [*names, "rollouts/step_5.jsonl", "sources/loss-step_6.py", "adapters/step_10/a", "final/a"]:
        (run.path / name).parent.mkdir(parents=True, exist_ok=True)
        (run.path / name).touch()
    for _ in range(2):
        rewind(run, 4)
        assert run.metrics.read_text() == '{"step":1}\n{"step":2}\n{"step":3}\n{"step":4}\n'
        left = [path for inner in ("rollouts", "sources", "adapters") for path in (run.path / inner).rglob("*")]
        assert {str(path.relative_to(run.path)) for path in left if path.is_file()} == {
            *names,
            "adapters/final-step_10/a",
        }
        assert sorted(path.name for path in run.checkpoints.iterdir()) == ["damaged-step_10", "step_2", "step_4"]
